#include "launch/study/chart.h"

#include "base/sizes.h"

typedef bool likeness(const rf_point *a, const rf_point *b);

static bool same_job(const rf_row *a, const rf_row *b) {
    return a->length == b->length && rf_same(a->model, b->model) && rf_same(a->scaling, b->scaling) &&
           rf_same(a->weights, b->weights) && rf_same(a->hardware, b->hardware);
}

static bool same_panel(const rf_point *a, const rf_point *b) {
    return same_job(a->row, b->row) && rf_same(a->row->baseline, b->row->baseline) &&
           rf_same(a->baseline_devices, b->baseline_devices);
}

static bool same_method(const rf_point *a, const rf_point *b) { return rf_same(a->row->attention, b->row->attention); }
static bool same_layout(const rf_point *a, const rf_point *b) { return rf_same(a->row->layout, b->row->layout); }
static bool same_series(const rf_point *a, const rf_point *b) { return same_method(a, b) && same_layout(a, b); }

static bool same_tick(const rf_point *a, const rf_point *b) {
    return rf_same(a->row->subset, b->row->subset) && rf_same(a->row->devices, b->row->devices) && same_panel(a, b);
}

/* One file may hold studies of several clusters, in each of which the baseline is called "1". */
static const char *baseline_devices(const rf_table *table, const rf_row *row) {
    for (int i = 0; i < table->count; i++) {
        const rf_row *other = table->rows[i];
        if (rf_same(other->subset, row->baseline) && rf_same(other->started, row->started) &&
            rf_same(other->job_id, row->job_id) && same_job(other, row))
            return other->devices;
    }
    return "";
}

/* Of the rows of one case, the last counts. */
static void take_rows(const rf_table *table, rf_chart *chart) {
    int count = 0;
    for (int i = 0; i < table->count; i++) {
        const rf_row *row = table->rows[i];
        chart->failed += rf_same(row->check, "fail");
        if (!rf_was_measured(row) || rf_same(row->check, "fail")) continue;
        const rf_point point = {.row = row, .baseline_devices = baseline_devices(table, row)};
        int at = 0;
        while (at < count && !(same_tick(&chart->points[at], &point) && same_series(&chart->points[at], &point))) at++;
        chart->points[at] = point;
        chart->superseded += at < count;
        count += at == count;
    }
    chart->count = count;
}

static int *field(rf_point *point, size_t offset) { return (int *)((char *)point + offset); }

/* Numbers the kinds as they first appear, and returns how many there are. */
static int number(rf_chart *chart, likeness *alike, size_t offset) {
    int kinds = 0;
    rf_point *points = chart->points;
    for (int i = 0; i < chart->count; i++) {
        int first = 0;
        while (first < i && !alike(&points[first], &points[i])) first++;
        *field(&points[i], offset) = first == i ? kinds++ : *field(&points[first], offset);
    }
    return kinds;
}

static int in_order(const void *left, const void *right) {
    const rf_point *a = left, *b = right;
    if (a->panel != b->panel) return a->panel - b->panel;
    if (a->row->ranks != b->row->ranks) return a->row->ranks < b->row->ranks ? -1 : 1;
    return a->tick != b->tick ? a->tick - b->tick : a->series - b->series;
}

rf_status rf_chart_make(const rf_table *table, rf_chart *chart) {
    *chart = (rf_chart){0};
    RF_TRY(RF_NEW(chart->points, table->count));
    RF_TRY(RF_NEW(chart->panels, table->count));
    take_rows(table, chart);
    chart->panel_count = number(chart, same_panel, offsetof(rf_point, panel));
    chart->series_count = number(chart, same_series, offsetof(rf_point, series));
    chart->method_count = number(chart, same_method, offsetof(rf_point, method));
    chart->layout_count = number(chart, same_layout, offsetof(rf_point, layout));
    number(chart, same_tick, offsetof(rf_point, tick));

    qsort(chart->points, (size_t)chart->count, sizeof *chart->points, in_order);
    for (rf_point *point = chart->points; point < chart->points + chart->count; point++) {
        rf_chart_panel *panel = &chart->panels[point->panel];
        if (!panel->first) panel->first = point;
        panel->ticks += point == panel->first || !same_tick(point, point - 1);
        panel->end = point + 1;
        point->tick = panel->ticks - 1;
    }
    return RF_OK;
}

void rf_chart_free(rf_chart *chart) {
    free(chart->points);
    free(chart->panels);
    *chart = (rf_chart){0};
}

const rf_point *rf_series_sample(const rf_chart *chart, int series) {
    const rf_point *point = chart->points;
    while (point->series != series) point++;
    return point;
}
