/* A scaling study, put together from the rows of any number of jobs. docs/studies.md gives the rules. */
#ifndef RF_LAUNCH_REPORT_SCALING_H
#define RF_LAUNCH_REPORT_SCALING_H

#include "launch/report/chart.h"
#include "launch/study/row.h"

typedef struct {
    rf_chart chart; /* of the cases that ran; x is their ranks */

    /* By a point's index. */
    const char **baselines;        /* the subset that its speed-up is over */
    const rf_chart_point **starts; /* the point of one rank that starts its curve, whatever the layout; or NULL */

    int failed;           /* rows whose check failed, which are not plotted */
    int alone;            /* rows that have no other number of ranks to be compared with, where others do */
    rf_caption crossings; /* what rows and their baselines differ in, as in "commit, input" */
} rf_scaling_chart;

/* Sets each row's speedup, ideal_speedup and efficiency anew. The chart points into the table. Close it after a failure
 * too. */
rf_status rf_scaling_open(rf_table *table, rf_scaling_chart *study);
void rf_scaling_close(rf_scaling_chart *study);

/* On standard output, with a last column for whatever else tells the rows apart. */
void rf_scaling_print(const rf_table *table, const rf_scaling_chart *study);

/* "NVIDIA H100" for any number of them, and the proportions of a mix: "2 x NVIDIA H100 + NVIDIA L4". */
rf_caption rf_device_kinds(const char *devices);

#endif
