#include "launch/cli/bench_cases.h"

#include <float.h>

#include "base/sizes.h"
#include "kernels/reference.h"

/* A pair is a query block of a head, numbered as in the call's arrays. */
static int64_t pair_count(const rf_problem *p) { return (int64_t)p->call.queries.count * p->shape.heads; }
static int tiles_below(const rf_problem *p, int64_t pair) { return (int)(pair / p->shape.heads) * RF_TILES_PER_BLOCK; }
static int list_words(const rf_problem *p) { return (int)rf_ceil_div(tiles_below(p, pair_count(p)), 32); }

static int tiles_to_keep(int below, double share) {
    return (int)rf_max(0, lrint(share * (below + RF_TILES_PER_BLOCK)) - RF_TILES_PER_BLOCK);
}

/* Spreads the kept tiles evenly, from a start that differs by head. tests/peers/attention.py makes the same list. */
static void list_evenly(const rf_problem *p, double share, uint32_t *bits) {
    for (int64_t pair = 0; pair < pair_count(p); pair++) {
        const int below = tiles_below(p, pair), keep = tiles_to_keep(below, share);
        for (int t = 0; t < below; t++)
            if ((t + pair % p->shape.heads) * keep % below < keep) bits[pair * list_words(p) + t / 32] |= 1U << t % 32;
    }
}

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static rf_status download_scores(const rf_problem *p, float *scores, int tiles) {
    rf_device *device = p->device;
    const size_t bytes = (size_t)(pair_count(p) * tiles) * sizeof(float);
    rf_buffer buffer;
    RF_TRY(rf_device_alloc(device, RF_DEVICE_MEMORY, bytes, &buffer));
    rf_attention call = p->call;
    call.scores = (rf_tile_scores){buffer.data, tiles};
    rf_status status = device->ops->attend(device, &call);
    if (status == RF_OK) status = device->ops->download(device, scores, buffer.data, bytes);
    rf_device_free(device, &buffer);
    return status;
}

/* Calibrates on the very input, and notes in `bits` the tiles that the gate should then keep. */
static rf_status fit_gate(const rf_problem *p, rf_bench_case *variant, uint32_t *bits) {
    const int blocks = p->call.queries.count, tiles = blocks * RF_TILES_PER_BLOCK;
    const int64_t pairs = pair_count(p);
    float *scores;
    RF_TRY(RF_NEW(scores, pairs * (2 * tiles + 1)));
    float *sorted = scores + pairs * tiles, *thresholds = sorted + pairs * tiles;
    rf_status status = download_scores(p, scores, tiles);
#pragma omp parallel for schedule(dynamic)
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int below = tiles_below(p, pair), keep = tiles_to_keep(below, variant->share);
        float *best = sorted + pair * tiles;
        for (int t = 0; t < below; t++) best[t] = scores[pair * tiles + t];
        qsort(best, (size_t)below, sizeof(float), descending);
        float threshold = INFINITY;
        if (keep > 0) threshold = keep == below ? -FLT_MAX : (best[keep - 1] + best[keep]) / 2;
        thresholds[pair % p->shape.heads * blocks + pair / p->shape.heads] = threshold;
        for (int t = 0; t < below; t++)
            if (scores[pair * tiles + t] >= threshold) bits[pair * list_words(p) + t / 32] |= 1U << t % 32;
    }
    if (status == RF_OK) status = rf_device_copy_of(p->device, thresholds, pairs * sizeof(float), &variant->choice);
    variant->call.gate = (rf_gate){.thresholds = variant->choice.data, .blocks = blocks};
    free(scores);
    return status;
}

static rf_status choose_tiles(const rf_problem *p, rf_bench_case *variant, uint32_t *bits) {
    if (variant->mode == RF_BENCH_GATE) return fit_gate(p, variant, bits);
    list_evenly(p, variant->share, bits);
    if (variant->mode != RF_BENCH_LIST) return RF_OK;
    RF_TRY(rf_device_copy_of(p->device, bits, pair_count(p) * list_words(p) * sizeof *bits, &variant->choice));
    variant->call.list = (rf_tile_list){variant->choice.data, list_words(p)};
    return RF_OK;
}

static rf_status check_counts(const rf_problem *p, rf_bench_case *variant, const uint32_t *bits) {
    rf_tile_counts expected = {0, 0};
    for (int64_t pair = 0; pair < pair_count(p); pair++) {
        const int rows = p->host.keys.at[pair / p->shape.heads].rows, diagonal = (int)rf_ceil_div(rows, RF_TILE_KEYS);
        int kept = 0;
        for (int w = 0; w < list_words(p); w++) kept += __builtin_popcount(bits[pair * list_words(p) + w]);
        const int scored = variant->mode == RF_BENCH_LIST ? kept : tiles_below(p, pair);
        expected.scored += (uint64_t)(diagonal + scored);
        expected.kept += (uint64_t)(diagonal + kept);
        variant->operations += 2.0 * p->shape.head_dim * rows * ((double)(scored + kept) * RF_TILE_KEYS + rows + 1);
    }
    RF_TRY(p->device->ops->download(p->device, &variant->tiles, p->call.counts, sizeof variant->tiles));
    if (variant->tiles.scored == expected.scored && variant->tiles.kept == expected.kept) return RF_OK;
    return rf_fail("the %s kernel scored %llu tiles and kept %llu, where %llu and %llu are right.", p->device->kernel,
                   (unsigned long long)variant->tiles.scored, (unsigned long long)variant->tiles.kept,
                   (unsigned long long)expected.scored, (unsigned long long)expected.kept);
}

/* Compares the last rows of a pair with the reference, which is given the kept tiles as a list. */
static rf_status check_sample(const rf_problem *p, rf_bench_case *variant, const uint32_t *bits, int64_t pair) {
    enum { ROWS = 8 };
    const int head = (int)(pair % p->shape.heads);
    const rf_block whole = p->host.keys.at[pair / p->shape.heads];
    const int skipped = (int)rf_max(0, whole.rows - ROWS);
    const rf_block sample = {0, whole.position + skipped, whole.rows - skipped, whole.row + skipped, 0};
    rf_attention call = p->host;
    call.queries = (rf_block_table){&sample, 1};
    call.list = (rf_tile_list){bits + (pair - head) * list_words(p), list_words(p)};
    rf_errors errors = {0, 0};
    RF_TRY(rf_problem_compare(p, call, head, &errors));

    const double error = errors.kernel, bound = rf_error_bound(p->device->dtype, errors.rounded);
    if (error > bound)
        return rf_fail("the %s kernel is off by %.3g near row %d of head %d, where at most %.3g is right.",
                       p->device->kernel, error, sample.row, head, bound);
    if (error * variant->error_bound >= variant->error * bound) {
        variant->error = error;
        variant->error_bound = bound;
    }
    return RF_OK;
}

static rf_status run_and_check(rf_problem *p, rf_bench_case *variant, uint32_t *bits) {
    enum { SAMPLES = 4 };
    RF_TRY(choose_tiles(p, variant, bits));
    RF_TRY(rf_problem_reset(p));
    RF_TRY(rf_problem_attend(p, variant->call, variant->panel));
    RF_TRY(check_counts(p, variant, bits));
    for (int i = 0; i < SAMPLES; i++) RF_TRY(check_sample(p, variant, bits, (pair_count(p) - 1) * i / (SAMPLES - 1)));
    return RF_OK;
}

rf_status rf_bench_prepare(rf_problem *p, rf_bench_case *variant) {
    uint32_t *bits;
    RF_TRY(RF_NEW(bits, pair_count(p) * list_words(p)));
    variant->call = p->call;
    const rf_status status = run_and_check(p, variant, bits);
    free(bits);
    return status;
}
