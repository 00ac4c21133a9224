#include "launch/eval/card.h"

#include <math.h>

#include "base/csv.h"
#include "base/file.h"
#include "base/text.h"
#include "model/tokenizer/unicode.h"

// clang-format off
#define ESTIMATE(name) {name, RF_REAL, false}, {name "_low", RF_REAL, false}, {name "_high", RF_REAL, false}

const rf_card_column rf_card_columns[] = {
    {"version", RF_WHOLE, true}, {"test", RF_TEXT, true}, {"model", RF_TEXT, true}, {"task", RF_TEXT, true},
    {"length", RF_WHOLE, false}, {"depth", RF_WHOLE, false}, {"attention", RF_TEXT, true}, {"metric", RF_TEXT, false},
    {"samples", RF_WHOLE, false}, {"tokens", RF_WHOLE, false},

    ESTIMATE("score"), ESTIMATE("change"), ESTIMATE("kl"), ESTIMATE("agreement"), ESTIMATE("speedup"),
    {"seconds", RF_REAL, false}, {"select_seconds", RF_REAL, false}, {"scored_share", RF_REAL, false},
    {"kept_share", RF_REAL, false},

    {"settings", RF_TEXT, false},
    {"attention_used", RF_TEXT, false}, {"calibration", RF_TEXT, false}, {"weights", RF_TEXT, true},
    {"hardware", RF_TEXT, true}, {"device", RF_TEXT, false}, {"ranks", RF_WHOLE, false}, {"dtype", RF_TEXT, false},
    {"kernel", RF_TEXT, false}, {"started", RF_TEXT, false}, {"commit", RF_TEXT, false}, {0},
};
// clang-format on

json_t *rf_card_row(void) {
    json_t *row = json_object();
    for (const rf_card_column *column = rf_card_columns; column->name; column++)
        json_object_set_new(row, column->name, json_null());
    return row;
}

const char *rf_card_text(const json_t *row, const char *name) {
    const char *text = json_string_value(json_object_get(row, name));
    return text ? text : "";
}

double rf_card_number(const json_t *row, const char *name) {
    const json_t *cell = json_object_get(row, name);
    return json_is_number(cell) ? json_number_value(cell) : NAN;
}

static rf_label bound(const char *name, const char *side) {
    rf_label label;
    snprintf(label.text, sizeof label.text, "%s_%s", name, side);
    return label;
}

rf_estimate rf_card_estimate(const json_t *row, const char *name) {
    return (rf_estimate){rf_card_number(row, name), rf_card_number(row, bound(name, "low").text),
                         rf_card_number(row, bound(name, "high").text)};
}

/* A path need not be UTF-8. */
void rf_card_set_text(json_t *row, const char *name, const char *text) {
    char *copy = strdup(text);
    for (char *rest = copy; rest && *(rest += rf_valid_bytes(rf_view_of(rest)));) *rest = '?';
    json_object_set_new(row, name, copy && copy[0] ? json_string(copy) : json_null());
    free(copy);
}

void rf_card_set_number(json_t *row, const char *name, double number) {
    const rf_card_column *column = rf_card_columns;
    while (column->name && !rf_same(column->name, name)) column++;
    json_t *cell = !isfinite(number)          ? json_null()
                   : column->kind == RF_WHOLE ? json_integer(llround(number))
                                              : json_real(number);
    json_object_set_new(row, name, cell);
}

void rf_card_set_estimate(json_t *row, const char *name, rf_estimate estimate, double scale) {
    rf_card_set_number(row, name, scale * estimate.value);
    rf_card_set_number(row, bound(name, "low").text, scale * estimate.low);
    rf_card_set_number(row, bound(name, "high").text, scale * estimate.high);
}

const char *rf_card_caveat(const json_t *row) {
    return rf_caveat(rf_card_text(row, "weights"), rf_card_text(row, "hardware"));
}

static void put_cell(FILE *stream, const json_t *row, const rf_card_column *column) {
    const double number = rf_card_number(row, column->name);
    if (column->kind == RF_TEXT) rf_csv_put_text(stream, rf_card_text(row, column->name));
    if (isfinite(number)) fprintf(stream, column->kind == RF_WHOLE ? "%.0f" : "%.6g", number);
    fputc(column[1].name ? ',' : '\n', stream);
}

rf_status rf_card_write(const char *path, const json_t *rows) {
    rf_draft draft;
    RF_TRY(rf_draft_open(&draft, path));
    for (const rf_card_column *column = rf_card_columns; column->name; column++)
        fprintf(draft.stream, "%s%c", column->name, column[1].name ? ',' : '\n');
    for (size_t i = 0; i < json_array_size(rows); i++)
        for (const rf_card_column *column = rf_card_columns; column->name; column++)
            put_cell(draft.stream, json_array_get(rows, i), column);
    return rf_draft_commit(&draft);
}
