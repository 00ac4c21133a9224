#include "launch/method.h"

#include <string.h>

#include "base/sizes.h"
#include "calib/store.h"
#include "model/attention/bsfa.h"

static void warn_of_length(const rf_engine *engine, const rf_method_setup *method, int calibrated, int tokens) {
    const rf_choice *gate = &method->sparsity.mix.of[RF_GATE];
    const bool bsfa = gate->method == rf_method_number("bsfa");
    const int keep = (int)gate->keys[RF_BSFA_KEEP];
    if (calibrated < tokens)
        rf_engine_note(engine,
                       "warning: %s was calibrated on %s tokens, and this prompt has %s. %s, so calibrate on longer "
                       "samples for a sound result.",
                       method->calibration.text, rf_grouped(calibrated).text, rf_grouped(tokens).text,
                       bsfa ? "Later queries use its last thresholds" : "What it fitted may not hold there");
    if (bsfa && keep >= (tokens - 1) / RF_BLOCK_ROWS * RF_TILES_PER_BLOCK)
        rf_engine_note(
            engine, "warning: at %s tokens no block has more than %d tiles to choose from, so bsfa:keep=%d drops none.",
            rf_grouped(tokens).text, keep, keep);
}

/* On rank 0. */
static rf_status read_tables(rf_engine *engine, const char *named, int tokens, rf_method_setup *method,
                             rf_calibration *calibration) {
    const char *path = method->calibration.text;
    RF_TRY(named ? rf_path_format(&method->calibration, "%s", named)
                 : rf_store_find(engine->model->fingerprint, tokens, method->sparsity.tuned, &method->calibration));
    RF_TRY(rf_calibration_load(path, engine->model, calibration));
    method->hash = rf_hex(rf_calibration_hash(calibration));
    RF_TRY(rf_calibration_resolve(calibration, path, &method->sparsity, &method->tables));
    warn_of_length(engine, method, calibration->length, tokens);
    return RF_OK;
}

static rf_status share_tables(rf_world *world, rf_method_setup *method) {
    rf_method_table *first = method->tables.at;
    RF_TRY(rf_broadcast(world, 0, method, sizeof *method));
    rf_method_table *end = first + method->tables.count;
    for (rf_method_table *table = first; table < end && world->rank != 0; table++) table->values = NULL;
    for (rf_method_table *table = first; table < end; table++) {
        RF_TRY(rf_agree(world, table->values ? RF_OK : RF_NEW(table->values, rf_method_table_values(table))));
        RF_TRY(rf_broadcast(world, 0, table->values, rf_method_table_values(table) * sizeof(float)));
    }
    return RF_OK;
}

static rf_status bind(rf_engine *engine, rf_method_setup *method) {
    for (rf_method_table *t = method->tables.at; t < method->tables.at + method->tables.count; t++)
        RF_TRY(rf_device_copy_of(engine->device, t->values, rf_method_table_values(t) * sizeof(float), &t->on_device));
    if (rf_sparsity_bind(&method->sparsity, &method->tables, &engine->model->config) == RF_OK) return RF_OK;
    return rf_refuse("%s: %s", method->calibration.text, rf_last_error());
}

rf_status rf_pruned_method_open(rf_engine *engine, const char *attention, const char *prune, const char *calibration,
                                int tokens, rf_method_setup *method) {
    rf_world *world = &engine->world;
    memset(method, 0, sizeof *method);
    RF_TRY(rf_agree_on(world, "--attention", attention));
    RF_TRY(rf_agree_on(world, "--prune", prune));
    RF_TRY(rf_agree_on(world, "--calibration", calibration));
    RF_TRY(rf_sparsity_parse(attention, &method->sparsity));
    RF_TRY(rf_sparsity_prune(prune, &method->sparsity));
    if (!rf_sparsity_calibrated(&method->sparsity)) {
        if (calibration)
            rf_engine_note(engine, "%s attention does not use --calibration; add --attention bsfa.",
                           rf_sparsity_describe(&method->sparsity).text);
        return RF_OK;
    }
    rf_calibration file = {0};
    const rf_status status = world->rank == 0 ? read_tables(engine, calibration, tokens, method, &file) : RF_OK;
    rf_calibration_free(&file);
    RF_TRY(rf_agree(world, status));
    RF_TRY(share_tables(world, method));
    return rf_agree(world, bind(engine, method));
}

rf_status rf_method_adopt(rf_engine *engine, const char *attention, const rf_calibration *calibration,
                          rf_method_setup *method) {
    memset(method, 0, sizeof *method);
    RF_TRY(rf_sparsity_parse(attention, &method->sparsity));
    RF_TRY(rf_calibration_resolve(calibration, "the new calibration", &method->sparsity, &method->tables));
    return bind(engine, method);
}

void rf_method_close(rf_engine *engine, rf_method_setup *method) {
    for (int i = 0; i < method->tables.count; i++) rf_device_free(engine->device, &method->tables.at[i].on_device);
    rf_tables_free(&method->tables);
}
