/* From a calibration to what one run needs of it. */
#include <string.h>

#include "calib/calibration.h"
#include "model/attention/bsfa.h"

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

rf_status rf_calibration_resolve(const rf_calibration *calibration, const char *path, rf_sparsity *sparsity,
                                 rf_tables *tables) {
    if (sparsity->tuned) RF_TRY(read_layers(calibration, path, sparsity));
    for (const rf_method_table *t = calibration->tables.at; t < calibration->tables.at + calibration->tables.count;
         t++) {
        float *values = NULL;
        RF_TRY(rf_tables_add(tables, t->name, t->shape, &values));
        memcpy(values, t->values, rf_method_table_values(t) * sizeof(float));
    }
    const size_t layer_values = (size_t)calibration->heads * (size_t)calibration->blocks;
    float *thresholds = NULL;
    for (int layer = 0; layer < calibration->layers; layer++) {
        rf_choice *gate = &(sparsity->tuned ? &sparsity->layers[layer] : &sparsity->mix)->of[RF_GATE];
        if (gate->method != rf_method_number("bsfa")) continue;
        int level = 0;
        RF_TRY(rf_calibration_level(calibration, path, (int)gate->keys[RF_BSFA_KEEP], &level));
        gate->keys[RF_BSFA_KEEP] = calibration->keep[level];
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
