#include "launch/study/table.h"

#include <math.h>
#include <stdio.h>

#include "base/sizes.h"
#include "base/text.h"

static const struct {
    const char *title;
    rf_alignment alignment;
    int width; /* that usual cells take */
} columns[] = {
    {"tokens", RF_RIGHT, 9},     {"ranks", RF_LEFT, 0},     {"attention", RF_LEFT, 0}, {"layout", RF_LEFT, 10},
    {"seconds", RF_RIGHT, 0},    {"tokens/s", RF_RIGHT, 9}, {"TFLOP/s", RF_RIGHT, 0},  {"speed-up", RF_RIGHT, 0},
    {"efficiency", RF_RIGHT, 0}, {"kept", RF_RIGHT, 6},     {"wait", RF_RIGHT, 5},     {"peak", RF_RIGHT, 10},
    {"check", RF_LEFT, 9},
};

/* Decimals that leave four digits, or three of them after the point. */
static int decimals(double value) { return value < 10 ? 3 : value < 100 ? 2 : value < 1000 ? 1 : 0; }

static void add_figures(rf_line *line, const rf_row *row) {
    rf_line_add(line, RF_RIGHT, "%.*f", decimals(row->seconds), row->seconds);
    rf_line_add(line, RF_RIGHT, "%s", rf_grouped(llround(row->tokens_per_second)).text);
    rf_line_add(line, RF_RIGHT, "%.*f", decimals(row->tflops), row->tflops);
    rf_line_add(line, RF_RIGHT, "%.2f", row->speedup);
    rf_line_add(line, RF_RIGHT, "%.1f%%", 100 * row->efficiency);
    rf_line_add(line, RF_RIGHT, "%.1f%%", 100 * row->kept_share);
    rf_line_add(line, RF_RIGHT, "%.1f%%", 100 * row->wait_seconds / row->seconds);
    rf_line_add(line, RF_RIGHT, "%s", rf_byte_size((uint64_t)llround(row->peak_bytes)).text);
    rf_line_add(line, RF_LEFT, "%s", rf_same(row->check, "fail") ? "FAILED" : row->check);
}

static void make_line(const rf_row *row, rf_line *line) {
    line->count = 0;
    rf_line_add(line, RF_RIGHT, "%s", rf_grouped(llround(row->tokens)).text);
    rf_line_add(line, RF_LEFT, "%s", row->subset);
    rf_line_add(line, RF_LEFT, "%s", row->attention);
    rf_line_add(line, RF_LEFT, "%s", row->layout);
    if (rf_was_measured(row))
        add_figures(line, row);
    else
        rf_line_add(line, RF_LEFT, "%s%s%s", row->status, row->note[0] ? ": " : "", row->note);
}

void rf_study_fit(rf_study_printer *printer, const rf_row *row) {
    rf_line line;
    make_line(row, &line);
    rf_line_fit(&line, &printer->widths);
}

static void print_heading(rf_study_printer *printer, const rf_row *row) {
    const char *caveat = rf_caveat(row->weights, row->hardware);
    char heading[sizeof printer->heading];
    snprintf(heading, sizeof heading, "%s, %s scaling%s%s%s", row->model, row->scaling, caveat[0] ? " (" : "", caveat,
             caveat[0] ? ")" : "");
    if (rf_same(heading, printer->heading)) return;
    if (printer->heading[0]) putchar('\n');
    memcpy(printer->heading, heading, sizeof heading);
    rf_one_line(printer->heading, heading, sizeof heading);
    puts(heading);

    rf_line titles = {0};
    for (size_t i = 0; i < RF_COUNT(columns); i++) {
        rf_line_add(&titles, columns[i].alignment, "%s", columns[i].title);
        printer->widths.of[i] = (int)rf_max(printer->widths.of[i], columns[i].width);
    }
    if (printer->has_series) rf_line_add(&titles, RF_LEFT, "series");
    rf_line_fit(&titles, &printer->widths);
    rf_line_print(&titles, &printer->widths);
}

void rf_study_print(rf_study_printer *printer, const rf_row *row, const char *series) {
    rf_line line;
    print_heading(printer, row);
    make_line(row, &line);
    if (printer->has_series) rf_line_add(&line, RF_LEFT, rf_was_measured(row) ? "%s" : "(%s)", series);
    rf_line_print(&line, &printer->widths);
}
