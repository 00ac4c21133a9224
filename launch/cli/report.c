#include <string.h>

#include "base/file.h"
#include "base/sizes.h"
#include "launch/cli/bench_flags.h"
#include "launch/cli/commands.h"
#include "launch/cli/console.h"
#include "launch/eval/plots.h"
#include "launch/eval/table.h"
#include "launch/study/figures.h"
#include "launch/study/table.h"

static void print_table(const rf_table *table) {
    rf_study_printer printer = {0};
    for (int i = 0; i < table->count; i++) rf_study_fit(&printer, table->rows[i]);
    for (int i = 0; i < table->count; i++) rf_study_print(&printer, table->rows[i]);
}

static void tell_left_out(int rows, const char *why) {
    char note[256];
    snprintf(note, sizeof note, "the plots leave out %d row%s %s.", rows, rows == 1 ? "" : "s", why);
    if (rows > 0) rf_console_say(note, NULL);
}

typedef struct {
    const char *prefix;
    bool formats[RF_NO_FORMAT + 1]; /* the last means that nothing is drawn */
    bool asked_for;
} canvas;

static rf_status draw(canvas *c, const char *name, rf_script_writer *plot, const void *subject) {
    for (int format = 0; format < RF_NO_FORMAT && !c->formats[RF_NO_FORMAT]; format++) {
        if (!c->formats[format]) continue;
        rf_path path;
        bool installed = true;
        RF_TRY(rf_path_format(&path, "%s-%s.%s", c->prefix, name, rf_format_names[format]));
        const rf_status status = rf_gnuplot_draw(plot, subject, (rf_format)format, path.text, &installed);
        if (!installed && !c->asked_for) { /* a cluster may lack gnuplot, and the table is worth having */
            rf_console_say(rf_last_error(), NULL);
            c->formats[RF_NO_FORMAT] = true;
            return RF_OK;
        }
        RF_TRY(status);
        fprintf(stderr, "wrote %s\n", path.text);
    }
    return RF_OK;
}

static rf_status nothing_to_plot(const canvas *c) {
    if (!c->formats[RF_NO_FORMAT]) rf_console_say("there is nothing to plot.", NULL);
    return RF_OK;
}

static rf_status draw_chart(canvas *c, const rf_chart *chart) {
    tell_left_out(chart->failed, "whose check failed");
    tell_left_out(chart->superseded, "whose case stands again further down");
    if (chart->count == 0) return nothing_to_plot(c);
    RF_TRY(draw(c, "throughput", rf_plot_throughput, chart));
    RF_TRY(draw(c, "efficiency", rf_plot_efficiency, chart));
    return draw(c, "breakdown", rf_plot_breakdown, chart);
}

static rf_status report_study(canvas *c, const rf_table *table) {
    print_table(table);
    if (c->formats[RF_NO_FORMAT]) return RF_OK;
    rf_chart chart;
    rf_status status = rf_chart_make(table, &chart);
    if (status == RF_OK) status = draw_chart(c, &chart);
    rf_chart_free(&chart);
    return status;
}

static rf_status draw_evaluation(canvas *c, json_t *rows) {
    bool quality = false, needles = false;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        quality = quality || rf_shows_quality(rows, json_array_get(rows, i));
        needles = needles || rf_shows_needles(rows, json_array_get(rows, i));
    }
    if (!quality && !needles) return nothing_to_plot(c);
    if (quality) RF_TRY(draw(c, "quality", rf_plot_quality, rows));
    return needles ? draw(c, "needles", rf_plot_needles, rows) : RF_OK;
}

static rf_status report_csv(canvas *c, const char *file, const char *encoding) {
    rf_table tables[] = {{.format = &rf_study_format}, {.format = &rf_eval_format}};
    rf_status status = rf_table_read(file, encoding, tables, 2);
    if (status == RF_OK && tables[0].count + tables[1].count == 0)
        status = rf_refuse("%s has a header but no rows.", rf_file_name(file));
    if (status == RF_OK && tables[0].count > 0) status = report_study(c, &tables[0]);
    if (status == RF_OK && tables[1].count > 0) {
        json_t *rows = rf_table_json(&tables[1]);
        rf_eval_print(&tables[1]);
        status = draw_evaluation(c, rows);
        json_decref(rows);
    }
    rf_table_free(&tables[0]);
    rf_table_free(&tables[1]);
    return status;
}

static rf_status report_map(canvas *c, const char *file) {
    rf_map map;
    rf_status status = rf_map_read(file, &map);
    if (status == RF_OK) rf_map_print(&map);
    if (status == RF_OK) status = draw(c, "tiles", rf_plot_map, &map);
    rf_map_free(&map);
    return status;
}

/* The file is the one word that is neither a flag nor a flag's value. It is taken out of argv. */
static const char *take_file(int *argc, char **argv) {
    for (int i = 0; i < *argc; i++) {
        const char *word = argv[i];
        if (word[0] == '-' && word[1]) {
            i += !strchr(word, '=');
            continue;
        }
        memmove(argv + i, argv + i + 1, (size_t)(--*argc - i) * sizeof *argv);
        return word;
    }
    return NULL;
}

static rf_status default_prefix(const char *file, rf_path *prefix) {
    RF_TRY(rf_path_format(prefix, "%s", strcmp(file, "-") == 0 ? "study" : file));
    char *ending = strrchr(prefix->text, '.');
    if (ending && !strchr(ending, '/')) *ending = '\0';
    return RF_OK;
}

rf_status rf_report_command(int argc, char **argv) {
    const char *out = NULL, *encoding = NULL;
    rf_list format_list = {0};
    const rf_flag own[] = {
        {"--out", "PREFIX", rf_set_text, &out, "for PREFIX-throughput.pdf and so on; by default FILE's name"},
        {"--format", "NAME,NAME...", rf_add_items, &format_list, "pdf and svg (the default), png, gp or none"},
        rf_encoding_flag(&encoding),
        {0},
    };
    const rf_usage usage = {
        "report", "Prints and plots a FILE that `bench prefill` or `eval` wrote: ringfill report FILE.", {own}};
    const char *file = take_file(&argc, argv);
    RF_TRY(rf_parse_flags(&usage, argc, argv));
    if (!file) return rf_refuse("give the file that `bench prefill --out` or `eval` wrote: ringfill report FILE.");

    rf_path prefix;
    RF_TRY(default_prefix(file, &prefix));
    canvas c = {.prefix = out ? out : prefix.text, .asked_for = format_list.given || out};
    const char *list = format_list.given ? format_list.text : "pdf,svg";
    for (rf_item item; rf_next_item(&list, &item);) {
        int format = 0;
        RF_TRY(rf_parse_choice("--format", item.text, rf_format_names, &format));
        c.formats[format] = true;
    }
    return rf_looks_like_a_map(file) ? report_map(&c, file) : report_csv(&c, file, encoding);
}
