#include "launch/study/traffic.h"

#include <math.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/sizes.h"
#include "dist/ring.h"
#include "launch/study/median.h"

/* In each timing, so that the ranks' uneven start counts for little. */
enum { PASSES = 4 };

typedef struct {
    rf_engine *engine;
    int64_t row_words;
    bool in_ring;
    rf_sequence prompt;
    rf_pack pack;
    rf_layout layout;
    rf_route route;
    rf_ring ring;
    rf_buffer own, panels;
    uint64_t *block;             /* on the host */
    double *seconds, *each_rank; /* [repeats], [ranks] */
} rig;

static rf_status join_ring(rig *r, const rf_traffic *traffic) {
    rf_engine *engine = r->engine;
    const size_t row_bytes = (size_t)traffic->row_bytes;
    RF_TRY(RF_NEW(r->seconds, traffic->repeats));
    RF_TRY(RF_NEW(r->each_rank, engine->world.size));
    r->prompt.tokens = traffic->tokens;
    RF_TRY(rf_pack_make(&r->prompt, 1, (rf_sharing){0}, &r->pack));
    RF_TRY(rf_layout_make(RF_CONTIGUOUS, &r->pack, engine->ring_size, NULL, NULL, NULL, &r->layout));
    for (int block = 0; block < r->pack.blocks; block++) r->layout.owner[block] = block % engine->ring_size;

    const int ring_rank = rf_engine_ring_rank(engine);
    r->in_ring = ring_rank < engine->ring_size;
    if (!r->in_ring) return RF_OK;
    RF_TRY(rf_route_make(&r->layout, ring_rank, &r->route));
    RF_TRY(RF_NEW(r->block, RF_BLOCK_ROWS * r->row_words));
    RF_TRY(rf_device_alloc(engine->device, RF_DEVICE_MEMORY, (size_t)r->route.own_rows * row_bytes, &r->own));
    RF_TRY(rf_device_alloc(engine->device, RF_DEVICE_MEMORY,
                           rf_ring_bytes(r->pack.blocks, engine->ring_size, row_bytes), &r->panels));
    return rf_ring_open(engine->transport, engine->ring_order, &r->route, row_bytes, r->panels.data, &r->ring);
}

/* Every word of the prompt differs, and differs between seeds, so a misplaced or a stale one shows. */
static uint64_t word_at(const rig *r, uint64_t seed, const rf_block *block, int64_t index) {
    return rf_random_bits(seed, (uint64_t)(block->position * r->row_words + index));
}

static rf_status fill(rig *r, uint64_t seed) {
    rf_device *device = r->engine->device;
    for (const rf_block *block = r->route.own; block < r->route.own + r->route.own_blocks; block++) {
        const int64_t words = block->rows * r->row_words;
        for (int64_t i = 0; i < words; i++) r->block[i] = word_at(r, seed, block, i);
        RF_TRY(device->ops->upload(device, (uint64_t *)r->own.data + block->row * r->row_words, r->block,
                                   (size_t)words * sizeof *r->block));
    }
    return RF_OK;
}

static rf_status count_wrong(rig *r, uint64_t seed, const rf_panel *panel, const uint64_t *rows, int64_t *wrong) {
    rf_device *device = r->engine->device;
    RF_TRY(rf_ring_drain(&r->ring));
    const rf_block *first = r->route.visits + panel->first;
    for (const rf_block *block = first; block < first + panel->blocks; block++) {
        const int64_t words = block->rows * r->row_words;
        RF_TRY(device->ops->download(device, r->block, rows + block->row * r->row_words,
                                     (size_t)words * sizeof *r->block));
        for (int64_t i = 0; i < words; i++) *wrong += r->block[i] != word_at(r, seed, block, i);
    }
    return RF_OK;
}

/* wrong: NULL for a pass that reads nothing. */
static rf_status pass(rig *r, uint64_t seed, int64_t *wrong) {
    if (wrong) RF_TRY(fill(r, seed));
    RF_TRY(rf_ring_begin(&r->ring, r->own.data));
    for (int turn = 0; turn < r->route.panel_count; turn++) {
        const rf_panel *panel = NULL;
        void *rows = NULL;
        RF_TRY(rf_ring_next(&r->ring, &panel, &rows));
        if (wrong) RF_TRY(count_wrong(r, seed, panel, rows, wrong));
    }
    return RF_OK;
}

static rf_status time_passes(rig *r, double *slowest) {
    rf_world *world = &r->engine->world;
    RF_TRY(rf_barrier(world));
    const double start = rf_now();
    for (int i = 0; i < PASSES && r->in_ring; i++) RF_TRY(pass(r, 0, NULL));
    if (r->in_ring) RF_TRY(rf_ring_drain(&r->ring));
    const double mine = r->in_ring ? (rf_now() - start) / PASSES : 0;
    RF_TRY(rf_all_gather(world, &mine, r->each_rank, sizeof mine));
    for (int rank = 0; rank < world->size; rank++) *slowest = fmax(*slowest, r->each_rank[rank]);
    return RF_OK;
}

static rf_status exercise(rig *r, rf_traffic *traffic) {
    const int ring_size = r->engine->ring_size;
    if (r->in_ring) RF_TRY(pass(r, 1, &traffic->wrong_words));
    double sent = (double)r->ring.bytes_sent;
    for (int i = 0; i < traffic->repeats; i++) RF_TRY(time_passes(r, &r->seconds[i]));
    if (r->in_ring) RF_TRY(pass(r, 2, &traffic->wrong_words));
    RF_TRY(rf_all_sum(&r->engine->world, &traffic->wrong_words, 1, MPI_INT64_T));
    RF_TRY(rf_all_sum(&r->engine->world, &sent, 1, MPI_DOUBLE));

    int64_t shares = 0;
    const int size = rf_panel_blocks(r->pack.blocks);
    for (int first = 0; first < r->pack.blocks; first += size)
        shares += rf_min(rf_min(size, r->pack.blocks - first), ring_size);
    traffic->message_bytes = sent / (double)(shares * (ring_size - 1));
    traffic->bytes_per_rank = sent / ring_size;
    traffic->seconds = r->seconds[rf_median_index(r->seconds, traffic->repeats)];
    return RF_OK;
}

rf_status rf_time_traffic(rf_engine *engine, rf_traffic *traffic) {
    rig r = {.engine = engine, .row_words = traffic->row_bytes / 8};
    rf_status status = rf_agree(&engine->world, join_ring(&r, traffic));
    if (status == RF_OK) {
        status = exercise(&r, traffic);
        if (status != RF_OK) engine->world.broken = true;
    }
    rf_engine_conclude(engine, status);
    rf_ring_close(&r.ring);
    rf_device_free(engine->device, &r.own);
    rf_device_free(engine->device, &r.panels);
    rf_route_free(&r.route);
    rf_layout_free(&r.layout);
    rf_pack_free(&r.pack);
    free(r.block);
    free(r.seconds);
    free(r.each_rank);
    return status;
}
