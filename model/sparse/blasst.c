/* BLASST: a gate. A tile below the diagonal is dropped when, for every query, its largest weight is under lambda times
 * the largest so far. Weights thin out as a sequence grows, so lambda is a / tokens, with one `a` for the whole model.
 * "So far" follows the order of visits, which is the same on every ring. */
#include "model/sparse/blasst.h"

#include <math.h>

#include "model/sparse/method.h"

static rf_status check(const rf_choice *choice) {
    if (choice->keys[RF_BLASST_SPARSITY] == 0 || choice->keys[RF_BLASST_A] == 0) return RF_OK;
    return rf_refuse("blasst's sparsity only serves to look up its a. Give one of the two.");
}

static bool calibrated(const rf_choice *choice) { return choice->keys[RF_BLASST_A] == 0; }

static rf_status bind(rf_mix *mix, const rf_tables *tables, const rf_config *config) {
    (void)config;
    rf_choice *choice = &mix->of[RF_GATE];
    return rf_tables_find(tables, RF_BLASST_TABLE, (int64_t[]){RF_BLASST_STEPS + 1, 1, 1}, &choice->table);
}

static rf_gate gate(const rf_choice *choice, int layer, int tokens) {
    (void)layer;
    const double *keys = choice->keys;
    const double a = calibrated(choice) ? choice->table->values[lround(keys[RF_BLASST_SPARSITY] * RF_BLASST_STEPS)]
                                        : keys[RF_BLASST_A];
    return (rf_gate){.lambda = (float)fmin(a / tokens, 1)};
}

const rf_method rf_blasst_method = {
    .name = "blasst",
    .kind = RF_GATE,
    .keys = {[RF_BLASST_SPARSITY] = {"sparsity", 0, 1.0 / RF_BLASST_STEPS, 1, false},
             [RF_BLASST_A] = {"a", 0, 1e-20, 1e10, false}},
    .whole = true,
    .check = check,
    .calibrated = calibrated,
    .bind = bind,
    .gate = gate,
};
