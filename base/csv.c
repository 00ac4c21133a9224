#include "base/csv.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* How R writes an empty cell. */
static const char *const MISSING = "NA";

/* A spreadsheet may trim the spaces first. */
static bool needs_apostrophe(const char *text) {
    const char first = text[strspn(text, " ")];
    return (first && strchr("=+-@\t\r\n'", first)) || strcmp(text, MISSING) == 0;
}

void rf_csv_put_text(FILE *stream, const char *text) {
    const bool quoted = strpbrk(text, RF_CSV_SEPARATORS "\"\r\n");
    if (quoted) fputc('"', stream);
    if (needs_apostrophe(text)) fputc('\'', stream);
    for (; *text; text++) {
        if (*text == '"') fputc('"', stream);
        fputc(*text, stream);
    }
    if (quoted) fputc('"', stream);
}

/* The length of the line end that starts here, or 0. */
static int line_end(const char *c) {
    if (c[0] == '\r' && c[1] == '\n') return 2;
    return c[0] == '\r' || c[0] == '\n' ? 1 : 0;
}

int rf_csv_skip_line(rf_csv *csv) {
    int cells = 0;
    for (;;) {
        csv->next += strspn(csv->next, RF_CSV_SEPARATORS " \"");
        if (!*csv->next || line_end(csv->next)) break;
        csv->next += strcspn(csv->next, RF_CSV_SEPARATORS "\r\n");
        cells++;
    }
    csv->next += line_end(csv->next);
    csv->lines_read++;
    return cells;
}

/* Copies a cell to *end, moves *end past it, and stops at the separator or the line end that follows it. */
static rf_status copy_cell(rf_csv *csv, char **end) {
    const char *from = csv->next + strspn(csv->next, " ");
    char *to = *end;

    /* Inside quotation marks anything is text, and two of them stand for one. */
    if (*from == '"') {
        from++;
        while (from[0] != '"' || from[1] == '"') {
            if (!*from)
                return rf_refuse("%s, line %d: a quotation mark is never closed. If the row was cut short, remove it.",
                                 csv->name, csv->line);
            if (line_end(from) == 1) csv->lines_read++; /* a CRLF counts at its LF */
            *to++ = *from;
            from += *from == '"' ? 2 : 1;
        }
        from++;
    }

    while (*from && *from != csv->separator && !line_end(from)) *to++ = *from++;
    csv->next = from;
    *end = to;
    return RF_OK;
}

/* Ends a cell with a NUL, and returns its text without the spaces round it or the apostrophe of rf_csv_put_text. */
static char *trim_cell(char *cell, char *end) {
    while (end > cell && end[-1] == ' ') end--;
    *end = '\0';
    cell += strspn(cell, " ");
    if (strcmp(cell, MISSING) == 0) return end;
    return cell[0] == '\'' && needs_apostrophe(cell + 1) ? cell + 1 : cell;
}

rf_status rf_csv_next(rf_csv *csv) {
    char *to = csv->buffer;
    csv->lines_read++;
    csv->line = csv->lines_read;
    for (csv->count = 0; csv->count < RF_CSV_CELLS; csv->next++) {
        char *cell = to;
        RF_TRY(copy_cell(csv, &to));
        csv->cells[csv->count++] = trim_cell(cell, to);
        to++; /* past the NUL */
        if (*csv->next == csv->separator) continue;
        csv->end = csv->next;
        csv->next += line_end(csv->next);
        return RF_OK;
    }
    return rf_refuse("%s, line %d: there are more than %d columns.", csv->name, csv->line, RF_CSV_CELLS);
}

rf_status rf_csv_number(rf_csv *csv, const char *column, const char *cell, bool whole, double *value, bool *percent) {
    /* strtod reads a copy, with a point for either decimal mark. */
    char text[64];
    const bool fits = snprintf(text, sizeof text, "%s", cell) < (int)sizeof text;
    char *mark = strpbrk(text, ".,");
    const char found = (char)(mark ? *mark : '\0');
    if (mark) *mark = '.';
    char *end = NULL;
    *value = strtod(text, &end);
    *percent = !whole && strcmp(end + strspn(end, " "), "%") == 0;
    const bool is_number = fits && end > text && (!*end || *percent) && isfinite(*value);

    /* A comma is a decimal mark only where it does not part the cells, and 8.192 tokens are not eight. */
    const bool grouped = (found == ',' && csv->separator == ',') || (whole && mark && end - mark == 4);
    if (!is_number || grouped || (whole && *value != floor(*value)))
        return rf_refuse("%s, line %d: %s is '%.*s'. Save it as a plain %snumber, with no unit or thousands separator.",
                         csv->name, csv->line, column, rf_start_within(cell, 64), cell, whole ? "whole " : "");

    if (strpbrk(text, "eE")) return RF_OK; /* beside an exponent, no mark parts thousands */
    if (found && csv->decimal_mark && found != csv->decimal_mark)
        return rf_refuse(
            "%s, line %d: %s is '%s', but earlier numbers have '%c' as their decimal mark. Save all alike, "
            "with no thousands separator.",
            csv->name, csv->line, column, cell, csv->decimal_mark);
    if (found) csv->decimal_mark = found;
    return RF_OK;
}
