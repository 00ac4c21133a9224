/* A study's rows as a table on standard output. */
#ifndef RF_LAUNCH_STUDY_TABLE_H
#define RF_LAUNCH_STUDY_TABLE_H

#include "launch/study/row.h"

typedef struct {
    bool has_series; /* a last column, which the caller sets */
    rf_widths widths;
    char heading[1024]; /* of the last row */
} rf_study_printer;

/* Widens the columns for a row to come. One that is not measured yet gets the room that usual figures take. */
void rf_study_fit(rf_study_printer *printer, const rf_row *row);

/* Starts with a heading where the row has another model or kind of scaling than the last. */
void rf_study_print(rf_study_printer *printer, const rf_row *row, const char *series);

#endif
