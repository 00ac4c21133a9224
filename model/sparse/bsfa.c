/* Block Sparse Flash Attention: a gate. A tile below the diagonal is kept when its largest score reaches the threshold
 * calibrated for its layer, head and query block. No other tile has a say, so every ring keeps the same ones. */
#include "model/sparse/bsfa.h"

#include <limits.h>

#include "model/sparse/method.h"

static rf_status bind(rf_mix *mix, const rf_tables *tables, const rf_config *config) {
    return rf_tables_find(tables, RF_BSFA_TABLE, (int64_t[]){config->layers, config->heads, 0},
                          &mix->of[RF_GATE].table);
}

static rf_gate gate(const rf_choice *choice, int layer, int tokens) {
    (void)tokens;
    const int64_t *shape = choice->table->shape;
    return (rf_gate){.thresholds = (const float *)choice->table->on_device.data + layer * shape[1] * shape[2],
                     .blocks = (int)shape[2],
                     .sink_tiles = (int)choice->keys[RF_BSFA_SINK]};
}

const rf_method rf_bsfa_method = {
    .name = "bsfa",
    .kind = RF_GATE,
    .keys = {[RF_BSFA_KEEP] = {"keep", 0, 1, INT_MAX, true}, [RF_BSFA_SINK] = {"sink", 0, 0, INT_MAX, true}},
    .calibrated = rf_always,
    .bind = bind,
    .gate = gate,
};
