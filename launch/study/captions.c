#include "launch/study/captions.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"

__attribute__((format(printf, 2, 3))) static void add(rf_caption *caption, const char *format, ...) {
    const size_t used = strlen(caption->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(caption->text + used, sizeof caption->text - used, format, arguments);
    va_end(arguments);
}

/* The arguments of "%.*s" for as much of a name as a figure has room for. */
#define START(text, most) rf_start_within(text, most), (text)

static rf_label short_count(double tokens) {
    const int64_t count = llround(tokens);
    rf_label label = rf_grouped(count);
    if (count % (1 << 20) == 0)
        snprintf(label.text, sizeof label.text, "%.0fM", tokens / (1 << 20));
    else if (count % 1024 == 0)
        snprintf(label.text, sizeof label.text, "%.0fK", tokens / 1024);
    return label;
}

static bool is_strong(const rf_row *row) { return rf_same(row->scaling, rf_scaling_names[RF_STRONG]); }

/* Of a long path, the end says most. */
rf_caption rf_subject(const rf_row *row) {
    enum { LONGEST = 48 };
    rf_caption caption = {""};
    const char *model = row->model;
    if (strlen(model) > LONGEST) {
        model += strlen(model) - LONGEST;
        while ((*model & 0xC0) == 0x80) model++;
    }
    add(&caption, "%s%s", model > row->model ? "..." : "", model);
    if (rf_caveat(row->weights, row->hardware)[0]) add(&caption, " (%s)", rf_caveat(row->weights, row->hardware));
    return caption;
}

rf_caption rf_panel_title(const rf_chart_panel *panel, bool with_subject) {
    const rf_row *row = panel->first->row;
    rf_caption caption = {""};
    if (with_subject) add(&caption, "%s\n", rf_subject(row).text);
    if (is_strong(row))
        add(&caption, "%s tokens", short_count(row->length).text);
    else
        add(&caption, "Weak scaling by %s", rf_same(row->scaling, rf_scaling_names[RF_WEAK_WORK]) ? "work" : "tokens");
    if (!rf_same(row->baseline, "1")) add(&caption, " (baseline: %.*s)", START(row->baseline, 48));
    return caption;
}

/* "2 x NVIDIA H100" without its count, or "" for a mix. */
static const char *only_device(const rf_row *row) {
    const char *times = strstr(row->devices, " x ");
    return times && !strstr(row->devices, " + ") ? times + 3 : "";
}

rf_caption rf_axis_title(const rf_chart_panel *panel) {
    const char *device = only_device(panel->first->row);
    for (const rf_point *point = panel->first; point < panel->end; point++)
        if (!rf_same(only_device(point->row), device)) device = "";
    rf_caption caption = {"Ranks"};
    if (device[0]) add(&caption, " (%.*s)", START(rf_same(device, "cpu") ? "CPU" : device, 48));
    if (!is_strong(panel->first->row)) add(&caption, " and tokens");
    return caption;
}

rf_caption rf_tick_label(const rf_row *row) {
    rf_caption caption = {""};
    const char *end = row->subset + rf_start_within(row->subset, 64);
    for (const char *c = row->subset; c < end; c++) add(&caption, *c == '+' ? "\n%c" : "%c", *c);
    if (!is_strong(row)) add(&caption, "\n%s", short_count(row->tokens).text);
    return caption;
}

rf_caption rf_series_label(const rf_chart *chart, const rf_point *point) {
    rf_caption caption = {""};
    add(&caption, "%.*s", START(point->row->attention, 48));
    if (chart->layout_count > 1) add(&caption, ", %.*s", START(point->row->layout, 16));
    return caption;
}
