/* CSV's records and cells, written for a spreadsheet to open, and read as one saves them. */
#ifndef RF_BASE_CSV_H
#define RF_BASE_CSV_H

#include <stdbool.h>
#include <stdio.h>

#include "base/status.h"

/* What may part the cells. */
#define RF_CSV_SEPARATORS ",;\t|"

enum { RF_CSV_CELLS = 1024 };

typedef struct {
    const char *name; /* for messages */
    const char *next; /* the text that is left */
    char *buffer;     /* for a record's cells: as long as the text, with its NUL */
    char separator;
    char decimal_mark; /* of the first fraction read; the others must agree */
    int lines_read;

    /* The last record. */
    int line, count;
    const char *end; /* in the text, before its line end */
    char *cells[RF_CSV_CELLS];
} rf_csv;

/* Reads a record, which has at least one cell. Cells lose their quotes, the spaces round them, and the apostrophe of
 * rf_csv_put_text. R's NA is empty. Lines end with LF, CRLF or CR. */
rf_status rf_csv_next(rf_csv *csv);

/* Passes over a line, whatever quotation marks it has. Returns how many cells it fills, by any separator. */
int rf_csv_skip_line(rf_csv *csv);

/* Reads a cell as a finite number. One that can be read in two ways is refused. "5%" is 5, and sets *percent. */
rf_status rf_csv_number(rf_csv *csv, const char *column, const char *cell, bool whole, double *value, bool *percent);

/* Text that a spreadsheet would take for a formula gets an apostrophe in front. */
void rf_csv_put_text(FILE *stream, const char *text);

#endif
