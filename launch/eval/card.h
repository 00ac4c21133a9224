/* An evaluation's scorecard: a JSON array with an object for each method on each part of a test. docs/evaluation.md
 * defines the cells. Users keep these in files, so a column may be added, but a change of meaning needs a new version.
 */
#ifndef RF_LAUNCH_EVAL_CARD_H
#define RF_LAUNCH_EVAL_CARD_H

#include "base/json.h"
#include "launch/eval/table.h"
#include "launch/study/row.h"

enum { RF_CARD_VERSION = 1 };

typedef struct {
    const char *name;
    rf_cell_type kind;
    bool needed; /* by a report */
} rf_card_column;

/* In the file's order. The last has no name. */
extern const rf_card_column rf_card_columns[];

/* A row with every cell empty, which is null. */
json_t *rf_card_row(void);

/* An empty cell is "" or NaN. An estimate takes three: NAME, NAME_low and NAME_high. */
const char *rf_card_text(const json_t *row, const char *name);
double rf_card_number(const json_t *row, const char *name);
rf_estimate rf_card_estimate(const json_t *row, const char *name);
void rf_card_set_text(json_t *row, const char *name, const char *text);
void rf_card_set_number(json_t *row, const char *name, double number);
void rf_card_set_estimate(json_t *row, const char *name, rf_estimate estimate, double scale);

static inline bool rf_card_is(const json_t *row, const char *name, const char *text) {
    return rf_same(rf_card_text(row, name), text);
}

/* What a reader must know before trusting the row's figures, or "". */
const char *rf_card_caveat(const json_t *row);

/* As CSV, whole or not at all. */
rf_status rf_card_write(const char *path, const json_t *rows);

/* As tables on standard output, which leave out the needle grid's single depths. */
void rf_card_print(const json_t *rows);

#endif
