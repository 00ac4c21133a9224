/* One block of queries, in two heads that share a KV head, against kernels/reference.h. */
#include <math.h>
#include <stdio.h>

#include "base/sizes.h"
#include "kernels/reference.h"
#include "runtime/check/mirror.h"

enum { HEADS = 2 };

/* A tile of unit keys scores about 3, and raises some query's maximum. The second tile's keys are faint: it scores
 * under 1, with a margin near -1. Each rule of the gate lies well between the two. */
static const float FAINT = 0.2F, THRESHOLD = 1.5F, LAMBDA = 0.7F;

typedef enum { DENSE, ABSOLUTE, RELATIVE, RULES } rule;
static const char *const rule_names[RULES] = {"dense", "gated", "BLASST"};

typedef struct {
    int head_dim, rows, earlier;
    rule rule;
    rf_dtype dtype;
} shape;

typedef struct {
    rf_tensor q, k, v, out;
    rf_block *queries, *keys;
    float *thresholds;
    rf_attention call;
} scene;

static scene lay_out(rf_arena *arena, shape s) {
    const int64_t keys = (int64_t)s.earlier * RF_BLOCK_ROWS + s.rows, width = (int64_t)HEADS * s.head_dim;
    scene in;
    in.q = rf_arena_matrix(arena, s.dtype, s.rows, width);
    in.k = rf_arena_matrix(arena, s.dtype, keys, s.head_dim);
    in.v = rf_arena_matrix(arena, s.dtype, keys, s.head_dim);
    in.out = rf_arena_matrix(arena, s.dtype, s.rows, width);
    in.queries = rf_arena_take(arena, sizeof(rf_block));
    in.keys = rf_arena_take(arena, (size_t)(s.earlier + 1) * sizeof(rf_block));
    in.thresholds = rf_arena_take(arena, HEADS * sizeof(float));
    in.call = (rf_attention){.head_dim = s.head_dim,
                             .scale = 1 / sqrtf((float)s.head_dim),
                             .q = rf_split_heads(in.q, s.head_dim),
                             .k = rf_split_heads(in.k, s.head_dim),
                             .v = rf_split_heads(in.v, s.head_dim),
                             .queries = {in.queries, 1},
                             .keys = {in.keys, s.earlier + 1},
                             .span = RF_ALL_TILES,
                             .gate = {.blocks = 1}};
    if (s.rule == ABSOLUTE) in.call.gate.thresholds = in.thresholds;
    if (s.rule == RELATIVE) in.call.gate.lambda = LAMBDA;
    in.call.state = rf_arena_take(arena, rf_attention_state_bytes(1, HEADS, s.head_dim));
    in.call.counts = rf_arena_take(arena, sizeof(rf_tile_counts));
    return in;
}

static void fill(const scene *in, shape s) {
    rf_draw(in->q, 1, 1);
    rf_draw(in->k, 2, 1);
    rf_draw(rf_rows(in->k, RF_TILE_KEYS, RF_TILE_KEYS), 3, FAINT);
    rf_draw(in->v, 4, 1);
    *in->queries = (rf_block){.position = s.earlier * RF_BLOCK_ROWS, .rows = s.rows};
    for (int block = 0; block <= s.earlier; block++) {
        const int first = block * RF_BLOCK_ROWS;
        in->keys[block] =
            (rf_block){.position = first, .rows = block < s.earlier ? RF_BLOCK_ROWS : s.rows, .row = first};
    }
    for (int head = 0; head < HEADS; head++) in->thresholds[head] = THRESHOLD;
}

static rf_status attend(const rf_mirror *mirror, shape s) {
    rf_device *device = mirror->device;
    scene in = lay_out(&(rf_arena){mirror->buffer.data, 0}, s);
    RF_TRY(rf_mirror_upload(mirror));
    in.call.span = RF_DIAGONAL;
    RF_TRY(device->ops->attend(device, &in.call));
    in.call.span = RF_BELOW_DIAGONAL;
    in.call.resume = true;
    in.call.out = rf_split_heads(in.out, s.head_dim);
    RF_TRY(device->ops->attend(device, &in.call));
    return rf_mirror_download(mirror);
}

/* exact, rounded: [rows, head dim]. */
static rf_status compare(const scene *in, shape s, double *exact, double *rounded, rf_kernel_result *result) {
    rf_tile_counts tiles = {0, 0};
    rf_kernel_result yardstick = {0};
    rf_attention call = in->call;
    double lse[RF_BLOCK_ROWS];
    for (int head = 0; head < HEADS; head++) {
        call.counts = &tiles;
        RF_TRY(rf_reference_attend(&call, (rf_precision){s.dtype, false}, 0, head, exact, lse));
        call.counts = NULL;
        RF_TRY(rf_reference_attend(&call, (rf_precision){s.dtype, true}, 0, head, rounded, lse));
        for (int i = 0; i < s.rows * s.head_dim; i++) {
            rf_compare(result, rf_element(in->out, i / s.head_dim, head * s.head_dim + i % s.head_dim), exact[i]);
            rf_compare(&yardstick, rounded[i], exact[i]);
        }
    }
    result->bound = rf_error_bound(s.dtype, yardstick.error);
    if (in->call.counts->scored != tiles.scored || in->call.counts->kept != tiles.kept) result->error = INFINITY;
    return RF_OK;
}

static rf_status check_on(const rf_mirror *mirror, shape s, rf_kernel_results *results) {
    const scene in = lay_out(&(rf_arena){mirror->host, 0}, s);
    fill(&in, s);
    RF_TRY(attend(mirror, s));

    char name[sizeof results->at->name];
    snprintf(name, sizeof name, "%s attention, head dim %d", rule_names[s.rule], s.head_dim);
    const int64_t elements = (int64_t)s.rows * s.head_dim;
    double *expected = NULL;
    RF_TRY(RF_NEW(expected, 2 * elements));
    const rf_status status = compare(&in, s, expected, expected + elements, rf_add_result(results, name));
    free(expected);
    return status;
}

rf_status rf_check_attention(rf_device *device, int head_dim, int rows, int earlier, rf_kernel_results *results) {
    rf_status status = RF_OK;
    for (rule each = DENSE; each < RULES && status == RF_OK; each++) {
        const shape s = {head_dim, rows, earlier, each, device->dtype};
        rf_arena count = {0};
        lay_out(&count, s);
        rf_mirror mirror;
        status = rf_mirror_open(device, count.used, &mirror);
        if (status == RF_OK) status = check_on(&mirror, s, results);
        rf_mirror_close(&mirror);
    }
    return status;
}
