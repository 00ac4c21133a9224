#include "launch/cli/output.h"

#include <math.h>
#include <stdlib.h>

#include "launch/cli/commands.h"
#include "launch/cli/console.h"

rf_output rf_output_open(bool as_json) {
    rf_output out = {.as_json = rf_process_is_root() && as_json, .as_text = rf_process_is_root() && !as_json};
    if (out.as_json) out.object = json_pack("{si}", "schema", 1);
    return out;
}

static rf_status print_json(const json_t *object) {
    char *text = json_dumps(object, JSON_REAL_PRECISION(10));
    if (!text) return rf_fail("cannot build the JSON result.");
    for (const char *next = text; *next;) {
        int32_t code = 0;
        const int length = rf_next_character(next, &code);
        if (rf_is_control(code))
            printf("\\u%04X", (unsigned)code);
        else
            fwrite(next, 1, (size_t)length, stdout);
        next += length;
    }
    putchar('\n');
    free(text);
    return RF_OK;
}

static void drop_object(rf_output *out) {
    json_decref(out->object);
    out->object = NULL;
}

rf_status rf_output_close(rf_output *out, rf_status status) {
    if (status == RF_OK && out->as_json) status = print_json(out->object);
    drop_object(out);
    return status;
}

void rf_output_fields(rf_output *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (json_object_update_new(out->object, json_vpack_ex(NULL, 0, format, arguments)) != 0) drop_object(out);
    va_end(arguments);
}

void rf_output_text(const rf_output *out, const char *format, ...) {
    if (!out->as_text) return;
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) return;

    const bool ends_line = format[strlen(format) - 1] == '\n';
    if (ends_line) text[length - 1] = '\0';
    const bool skips_line = format[0] == '\n' && text[0] == '\n';
    if (skips_line) putchar('\n');
    rf_console_name(text + skips_line);
    if (ends_line) putchar('\n');
    free(text);
}

rf_value rf_value_as(json_t *json, const char *format, ...) {
    rf_value value = {.json = json};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value.text, sizeof value.text, format, arguments);
    va_end(arguments);
    return value;
}

json_t *rf_json_number(double value) { return isfinite(value) ? json_real(value) : json_null(); }

static void print_row(rf_output *out, const rf_cell *cells, bool first) {
    rf_line titles = {0}, line = {0};
    for (const rf_cell *cell = cells; cell->key || cell->title; cell++) {
        if (!cell->title) continue;
        if (first) out->widths.of[line.count] = abs(cell->width);
        const rf_alignment alignment = cell->width < 0 ? RF_LEFT : RF_RIGHT;
        rf_line_add(&titles, alignment, "%s", cell->title);
        rf_line_add(&line, alignment, "%s", cell->value.text);
    }
    if (first) {
        rf_line_fit(&titles, &out->widths);
        rf_line_fit(&line, &out->widths);
        rf_line_print(&titles, &out->widths);
    }
    rf_line_print(&line, &out->widths);
    fflush(stdout); /* the next may take minutes */
}

void rf_output_row(rf_output *out, const char *list, const rf_cell *cells) {
    if (out->as_text) print_row(out, cells, !out->table || !rf_same(out->table, list));
    out->table = list;

    json_t *row = json_object();
    for (const rf_cell *cell = cells; cell->key || cell->title; cell++)
        if (cell->key && json_object_set_new(row, cell->key, cell->value.json) != 0) drop_object(out);
    if (json_array_append_new(json_object_get(out->object, list), row) != 0) drop_object(out);
}
