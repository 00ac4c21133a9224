/* From a calibration to what one run needs of it. */
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "model/sparse/blasst.h"
#include "model/sparse/bsfa.h"
#include "model/sparse/calibration.h"

static rf_status read_layers(const rf_calibration *calibration, const char *path, rf_sparsity *sparsity) {
    const char *rest = calibration->tuned;
    if (!rest) return rf_refuse("%s holds no tuned mix. Run `ringfill calibrate` with --max-loss, such as 1%%.", path);
    int layer = 0;
    for (; layer < calibration->layers && *rest; layer++) {
        const size_t length = strcspn(rest, " ");
        rf_sparsity_name spec;
        snprintf(spec.text, sizeof spec.text, "%.*s", (int)length, rest);
        if (rf_mix_parse(spec.text, &sparsity->layers[layer]) != RF_OK)
            return rf_refuse("%s, in layer %d of its tuned mix: %s", path, layer, rf_last_error());
        rest += length + strspn(rest + length, " ");
    }
    if (layer == calibration->layers && !*rest) return RF_OK;
    return rf_refuse("%s is damaged: its tuned mix does not have %d layers.", path, calibration->layers);
}

/* The lowest level that is at least a quarter of the key tiles, and at least 64 or half of them; or else the highest.
 * Under 8, a level costs a short prompt percents of perplexity, and saves it next to nothing. */
static int default_keep(const rf_calibration *c, int tokens) {
    const int64_t tiles = rf_ceil_div(tokens, RF_TILE_KEYS), fitted = (int64_t)c->blocks * RF_TILES_PER_BLOCK;
    const int64_t least = rf_max(rf_min(tiles, fitted) / 4, rf_min(rf_max(tiles / 2, 8), 64));
    int best = c->keep[0];
    for (const int32_t *keep = c->keep; keep < c->keep + c->levels; keep++)
        if (best < least ? *keep > best : *keep >= least && *keep < best) best = *keep;
    return best;
}

/* BLASST's lambda is a / tokens, so the `a` of long samples drops tiles that matter from a short prompt. Each halving
 * of the length therefore halves `a`, which keeps lambda under twice the samples'. Returns the sparsity for that. */
static rf_status ease_blasst(const rf_calibration *c, int tokens, double *sparsity) {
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
static rf_status settle_gate(const rf_calibration *c, int tokens, bool tuned, rf_choice *gate) {
    double *keys = gate->keys;
    if (gate->method == rf_method_number("bsfa") && keys[RF_BSFA_KEEP] == 0)
        keys[RF_BSFA_KEEP] = default_keep(c, tokens);
    if (gate->method != rf_method_number("blasst") || keys[RF_BLASST_A] != 0) return RF_OK;
    if (keys[RF_BLASST_SPARSITY] != 0 && !tuned) return RF_OK;
    if (keys[RF_BLASST_SPARSITY] == 0) keys[RF_BLASST_SPARSITY] = RF_BLASST_DEFAULT_SPARSITY;
    return ease_blasst(c, tokens, &keys[RF_BLASST_SPARSITY]);
}

rf_status rf_calibration_settle(const rf_calibration *calibration, const char *path, int tokens,
                                rf_sparsity *sparsity) {
    if (sparsity->tuned) RF_TRY(read_layers(calibration, path, sparsity));
    rf_mix *mixes = sparsity->tuned ? sparsity->layers : &sparsity->mix;
    for (int i = 0; i < (sparsity->tuned ? calibration->layers : 1); i++)
        if (settle_gate(calibration, tokens, sparsity->tuned, &mixes[i].of[RF_GATE]) != RF_OK)
            return rf_refuse("%s: %s", path, rf_last_error());
    return RF_OK;
}

rf_status rf_calibration_tables(const rf_calibration *calibration, const char *path, const rf_sparsity *sparsity,
                                rf_tables *tables) {
    for (const rf_method_table *t = calibration->tables.at; t < calibration->tables.at + calibration->tables.count;
         t++) {
        float *values = NULL;
        RF_TRY(rf_tables_add(tables, t->name, t->shape, &values));
        memcpy(values, t->values, rf_method_table_values(t) * sizeof(float));
    }
    const size_t layer_values = (size_t)calibration->heads * (size_t)calibration->blocks;
    float *thresholds = NULL;
    for (int layer = 0; layer < calibration->layers; layer++) {
        const rf_choice *gate = &rf_layer_mix(sparsity, layer)->of[RF_GATE];
        if (gate->method != rf_method_number("bsfa")) continue;
        int level = 0;
        RF_TRY(rf_calibration_level(calibration, path, (int)gate->keys[RF_BSFA_KEEP], &level));
        if (!thresholds)
            RF_TRY(rf_tables_add(tables, RF_BSFA_TABLE,
                                 (int64_t[]){calibration->layers, calibration->heads, calibration->blocks},
                                 &thresholds));
        memcpy(thresholds + (size_t)layer * layer_values,
               calibration->thresholds + (size_t)level * rf_level_values(calibration) + (size_t)layer * layer_values,
               layer_values * sizeof(float));
    }
    return RF_OK;
}
