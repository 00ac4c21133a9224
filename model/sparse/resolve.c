/* From a calibration to what one run needs of it. */
#include <string.h>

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

rf_status rf_calibration_settle(const rf_calibration *calibration, const char *path, int tokens,
                                rf_sparsity *sparsity) {
    if (sparsity->tuned) RF_TRY(read_layers(calibration, path, sparsity));
    rf_mix *mixes = sparsity->tuned ? sparsity->layers : &sparsity->mix;
    const int count = sparsity->tuned ? calibration->layers : 1;
    for (int i = 0; i < count; i++) {
        rf_choice *gate = &mixes[i].of[RF_GATE];
        const rf_method *method = rf_method_of(gate);
        if (method->settle && method->settle(gate, calibration, tokens, sparsity->tuned) != RF_OK)
            return rf_refuse("%s: %s", path, rf_last_error());
    }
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
    for (int layer = 0; layer < calibration->layers; layer++) {
        const rf_choice *gate = &rf_layer_mix(sparsity, layer)->of[RF_GATE];
        if (rf_method_of(gate)->extract) RF_TRY(rf_method_of(gate)->extract(gate, layer, calibration, path, tables));
    }
    return RF_OK;
}
