/* Rows sorted for plotting, by their traits: into panels, each with some of the chart's series along its ticks. */
#ifndef RF_LAUNCH_REPORT_CHART_H
#define RF_LAUNCH_REPORT_CHART_H

#include "launch/report/traits.h"

/* The traits that every chart has. Its own follow. */
enum { RF_MODEL_TRAIT, RF_CAVEAT_TRAIT, RF_OWN_TRAITS };
#define RF_SUBJECT_TRAITS (RF_TRAIT(RF_MODEL_TRAIT) | RF_TRAIT(RF_CAVEAT_TRAIT))

typedef struct {
    void *row;
    int index; /* of the row, in the traits */
    double x, y;
    double size;   /* puts the panels of a section in order */
    bool left_out; /* of the figures */

    /* Set by rf_chart_sort. */
    int section, panel, series;
    int slot, slots; /* its place among the points of its tick, and their number */
    int tick;        /* in its panel */
} rf_chart_point;

typedef struct {
    const rf_chart_point *first, *end; /* by series, then y, then x */
    const rf_chart_point **by_x;       /* the same points, by x and then series */
    const rf_chart_point ***ticks;     /* where each x starts among those */
    int tick_count;
} rf_chart_panel;

typedef struct {
    int index;           /* of one of its rows */
    int method, variant; /* its two halves, each numbered from 0 */
} rf_series;

/* Rows that agree in all of these and in x and y are repeats, of which the last counts. */
typedef struct {
    rf_trait_set section; /* those of a panel's by which panels stay together */
    rf_trait_set panel;
    rf_trait_set method, variant; /* of a series: the first gives its colour, and the second its dashes */
} rf_chart_keys;

typedef struct {
    rf_traits traits;
    rf_chart_point *points; /* by index; once sorted, only those that are plotted, panel by panel */
    int count;

    /* Set by rf_chart_sort. */
    rf_chart_keys keys;
    rf_chart_panel *panels;
    rf_series *series;
    int panel_count, series_count, method_count;
    int repeats;      /* rows left out as such */
    bool one_subject; /* all have the same model and caveat */
    const rf_chart_point **by_x, ***ticks;
} rf_chart;

/* With room for so many points. Close it after a failure too. */
rf_status rf_chart_open(rf_chart *chart, int points);
void rf_chart_close(rf_chart *chart);

rf_status rf_chart_sort(rf_chart *chart, rf_chart_keys keys);

/* The model and its caveat, for the heading if the chart has one subject, and else for a panel's title. */
rf_caption rf_chart_heading(const rf_chart *chart);
rf_caption rf_panel_subject(const rf_chart *chart, const rf_chart_panel *panel);

rf_caption rf_series_label(const rf_chart *chart, int series);

#endif
