#include "launch/study/operations.h"

#include <math.h>

#include "base/sizes.h"
#include "model/prefill.h"

rf_operations rf_count_operations(const rf_config *config, int64_t tokens) {
    const rf_work work = rf_layer_work(config);
    const double keys_and_values = 4.0 * config->hidden * config->kv_heads * config->head_dim;
    rf_operations count = {.linear = 2.0 * config->hidden * config->vocabulary};
    for (int layer = 0; layer < config->layers; layer++) {
        /* In the last layer, tokens before the last block give only their keys and values. */
        const int64_t first = layer < config->layers - 1 ? 0 : (tokens - 1) / RF_BLOCK_ROWS * RF_BLOCK_ROWS;
        const int window = config->windows[layer];
        count.linear += (double)first * keys_and_values + (double)(tokens - first) * work.per_token;
        count.attention += (double)rf_visible_pairs(first, tokens - first, window) * work.per_pair;
        count.tiles +=
            (double)config->heads * (double)(rf_causal_tiles(tokens, window) - rf_causal_tiles(first, window));
    }
    return count;
}

static double dense_operations(const rf_config *config, int64_t tokens) {
    const rf_operations count = rf_count_operations(config, tokens);
    return count.linear + count.attention;
}

int64_t rf_scaled_tokens(const rf_config *config, rf_scaling scaling, int64_t length, double factor) {
    if (scaling == RF_STRONG || factor == 1) return length;
    if (scaling == RF_WEAK_TOKENS) return rf_max(llround((double)length * factor), 1);

    /* The whole number of blocks that comes nearest to the work. */
    const double wanted = factor * dense_operations(config, length);
    int64_t few = 1;
    int64_t many = INT32_MAX / RF_BLOCK_ROWS + 1;
    while (many - few > 1) {
        const int64_t middle = (few + many) / 2;
        if (dense_operations(config, middle * RF_BLOCK_ROWS) < wanted)
            few = middle;
        else
            many = middle;
    }
    const double under = wanted - dense_operations(config, few * RF_BLOCK_ROWS);
    const double over = dense_operations(config, many * RF_BLOCK_ROWS) - wanted;
    return (under < over ? few : many) * RF_BLOCK_ROWS;
}
