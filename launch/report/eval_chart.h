/* An evaluation's rows, from any number of jobs, sorted for its two figures. */
#ifndef RF_LAUNCH_REPORT_EVAL_CHART_H
#define RF_LAUNCH_REPORT_EVAL_CHART_H

#include "calib/eval/table.h"
#include "launch/report/page.h"

enum { RF_FOOTNOTES = 9 };

/* The needle grid's colours. */
#define RF_NONE_FOUND "#e8884a"
#define RF_HALF_FOUND "#f7f0d8"
#define RF_ALL_FOUND "#56b4e9"

typedef struct {
    rf_chart chart;
    int columns; /* that suit its panels */

    /* Why points are unsound. The last footnote stands for any more reasons. */
    int footnote_count;
    const char *reasons[RF_FOOTNOTES];
    rf_caption footnotes[RF_FOOTNOTES];
    rf_key_entry key[RF_FOOTNOTES + 4]; /* the figure's own entries, then the footnotes */
} rf_eval_chart;

/* Both point into the table, and must not move. Close `chart` after a failure too. */

/* Of each job, the rows that sum it up: a panel for each test, and a series for each method. */
rf_status rf_quality_open(const rf_table *table, rf_eval_chart *quality);

/* The needle test's single depths: a panel for each method and kind, with the length as x and the depth as y. */
rf_status rf_needles_open(const rf_table *table, rf_eval_chart *needles);

/* The number of the footnote that says why a row is unsound, from 1; or 0. */
int rf_footnote_of(const rf_eval_chart *chart, const rf_eval_row *row);

/* Its sign, of which the first is "". */
extern const char *const rf_footnote_signs[RF_FOOTNOTES + 1];

/* What a panel shows, but for its subject. */
rf_caption rf_eval_title(const rf_eval_chart *chart, const rf_chart_panel *panel);

#endif
