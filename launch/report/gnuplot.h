/* Speaking to gnuplot. A script sends its figure to standard output, so that no path has to stand in it. */
#ifndef RF_LAUNCH_REPORT_GNUPLOT_H
#define RF_LAUNCH_REPORT_GNUPLOT_H

#include <stdbool.h>
#include <stdio.h>

#include "base/status.h"

typedef enum { RF_PDF, RF_SVG, RF_PNG, RF_SCRIPT, RF_NO_FORMAT } rf_format;

/* By format, then NULL. */
extern const char *const rf_format_names[];

/* Starts a script for a figure of so many inches, with 8-point text. It defines `mark`, the size of a point. */
rf_status rf_gnuplot_begin(FILE *script, rf_format format, double width, double height);

/* Writes any text as a string that shows just that text. A '\n' starts another line. */
void rf_gnuplot_string(FILE *script, const char *text);

/* A file in memory, to write a script to. The caller closes it. */
rf_status rf_gnuplot_open(FILE **script);

/* Runs such a script. The picture passes through this process, since gnuplot does not check its writes: see to the
 * stream's errors. *installed is set to false if it failed for want of gnuplot. */
rf_status rf_gnuplot_run(FILE *script, FILE *picture, bool *installed);

#endif
