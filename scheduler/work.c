#include "scheduler/work.h"

#include "base/sizes.h"

static int64_t pairs_before(int64_t position, int window) {
    const int64_t rising = window > 0 ? rf_min(position, window) : position;
    return rising * (rising + 1) / 2 + (position - rising) * window;
}

int64_t rf_visible_pairs(int64_t first, int64_t rows, int window) {
    return pairs_before(first + rows, window) - pairs_before(first, window);
}

int64_t rf_block_tiles(rf_block queries, int window) {
    const int64_t oldest_key = window > 0 ? rf_max(queries.position - window + 1, 0) : 0;
    return rf_ceil_div(queries.position + queries.rows, RF_TILE_KEYS) - oldest_key / RF_TILE_KEYS;
}

int64_t rf_causal_tiles(int64_t tokens, int window) {
    int64_t tiles = 0;
    for (int first = 0; first < tokens; first += RF_BLOCK_ROWS)
        tiles +=
            rf_block_tiles((rf_block){.position = first, .rows = (int)rf_min(RF_BLOCK_ROWS, tokens - first)}, window);
    return tiles;
}

double rf_block_seconds(const rf_work *work, const rf_capability *capability, rf_block block) {
    const double pairs = (double)rf_visible_pairs(block.position, block.rows, work->window);
    return pairs * work->per_pair / capability->attention + block.rows * work->per_token / capability->projection;
}
