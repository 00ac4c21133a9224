/* BLASST: a gate. A tile below the diagonal is dropped when, for every query, its largest weight is under lambda times
 * the largest so far. Weights thin out as a sequence grows, so lambda is a / tokens, with one `a` for the whole model.
 * "So far" follows the order of visits, which is the same on every ring. */
#include "model/sparse/blasst.h"

#include <math.h>

#include "model/sparse/calibration.h"

/* Its keys. Each is 0 if not given, and where both are, the sparsity is yet to be chosen for the prompt's length. */
enum { SPARSITY, A };

static const double DEFAULT_SPARSITY = 0.5;

static rf_status check(const rf_choice *choice) {
    if (choice->keys[SPARSITY] == 0 || choice->keys[A] == 0) return RF_OK;
    return rf_refuse("blasst's sparsity only serves to look up its a. Give one of the two.");
}

static bool calibrated(const rf_choice *choice) { return choice->keys[A] == 0; }

/* lambda is a / tokens, so the `a` of long samples drops tiles that matter from a short prompt. Each halving
 * of the length therefore halves `a`, which keeps lambda under twice the samples'. Returns the sparsity for that. */
static rf_status ease(const rf_calibration *c, int tokens, double *sparsity) {
    const rf_method_table *table = NULL;
    RF_TRY(rf_tables_find(&c->tables, RF_BLASST_TABLE, (int64_t[]){RF_BLASST_STEPS + 1, 1, 1}, &table));
    long step = lround(*sparsity * RF_BLASST_STEPS);
    double a = table->values[step];
    for (int length = c->length; tokens <= length / 2; length /= 2) a /= 2;
    while (step > 1 && table->values[step] > a) step--;
    *sparsity = (double)step / RF_BLASST_STEPS;
    return RF_OK;
}

/* A key that the user gave stays as it is. */
static rf_status settle(rf_choice *choice, const rf_calibration *calibration, int tokens, bool tuned) {
    double *keys = choice->keys;
    if (keys[A] != 0 || (keys[SPARSITY] != 0 && !tuned)) return RF_OK;
    if (keys[SPARSITY] == 0) keys[SPARSITY] = DEFAULT_SPARSITY;
    return ease(calibration, tokens, &keys[SPARSITY]);
}

static rf_status bind(rf_mix *mix, const rf_tables *tables, const rf_config *config) {
    (void)config;
    rf_choice *choice = &mix->of[RF_GATE];
    return rf_tables_find(tables, RF_BLASST_TABLE, (int64_t[]){RF_BLASST_STEPS + 1, 1, 1}, &choice->table);
}

static rf_gate gate(const rf_choice *choice, int layer, int tokens) {
    (void)layer;
    const double *keys = choice->keys;
    const double a = calibrated(choice) ? choice->table->values[lround(keys[SPARSITY] * RF_BLASST_STEPS)] : keys[A];
    return (rf_gate){.lambda = (float)fmin(a / tokens, 1)};
}

const rf_method rf_blasst_method = {
    .name = "blasst",
    .kind = RF_GATE,
    .keys = {[SPARSITY] = {"sparsity", 0, 1.0 / RF_BLASST_STEPS, 1, false}, [A] = {"a", 0, 1e-20, 1e10, false}},
    .whole = true,
    .check = check,
    .calibrated = calibrated,
    .bind = bind,
    .settle = settle,
    .gate = gate,
};
