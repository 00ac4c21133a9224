/* A study's rows sorted for plotting. A panel holds the rows of one model, scaling, length and baseline; a series is a
 * method with a layout; and a tick is a subset of ranks on a panel's axis. */
#ifndef RF_LAUNCH_STUDY_CHART_H
#define RF_LAUNCH_STUDY_CHART_H

#include "launch/study/row.h"

typedef struct {
    const rf_row *row;
    const char *baseline_devices;
    int panel, series;  /* numbered from 0 */
    int method, layout; /* the series' two halves, numbered likewise */
    int tick;           /* within the panel, by number of ranks */
} rf_point;

typedef struct {
    const rf_point *first, *end; /* by tick, then by series */
    int ticks;
} rf_chart_panel;

typedef struct {
    rf_point *points;
    rf_chart_panel *panels;
    int count, panel_count, series_count, method_count, layout_count;
    int failed, superseded; /* rows left out */
} rf_chart;

/* It points into the table. Free it after a failure too. */
rf_status rf_chart_make(const rf_table *table, rf_chart *chart);
void rf_chart_free(rf_chart *chart);

/* Some point of the series. */
const rf_point *rf_series_sample(const rf_chart *chart, int series);

#endif
