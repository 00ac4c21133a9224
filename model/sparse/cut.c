/* A pruner after the idea of CutAttn. Attention changes most at a few layers, which calibration finds. If the prompt's
 * last queries are focused there, the blocks that they ignore go no further. */
#include "model/sparse/cut.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/sizes.h"

enum { CUTS, ENTROPY, MASS, QUERIES, LAST, AFTER };

/* The last queries lie in at most two blocks. */
typedef struct {
    rf_block *blocks;
    rf_tensor q, out;
    float *log_sums; /* [own blocks, queries, heads] */
} scratch;

static size_t carve(const rf_config *config, rf_dtype dtype, int own_blocks, int queries, void *base, scratch *s) {
    rf_arena arena = {base, 0};
    s->blocks = rf_arena_take(&arena, 2 * sizeof(rf_block));
    s->q = rf_arena_matrix(&arena, dtype, queries, (int64_t)config->heads * config->head_dim);
    s->out = rf_arena_matrix(&arena, dtype, queries, s->q.cols);
    s->log_sums = rf_arena_take(&arena, (size_t)own_blocks * (size_t)(queries * config->heads) * sizeof(float));
    return arena.used;
}

static size_t scratch_bytes(const rf_config *config, const rf_method_shape *shape) {
    return carve(config, shape->dtype, shape->own_blocks, RF_BLOCK_ROWS, NULL, &(scratch){0});
}

static size_t bytes_of(rf_tensor q, int64_t rows) { return (size_t)(rows * q.cols) * rf_dtype_bytes(q.dtype); }

/* Gives every rank the queries from position `start` on. host: zeroed, with room for them. */
static rf_status share_queries(const rf_method_view *view, int start, rf_tensor q, char *host) {
    const rf_route *route = view->route;
    RF_TRY(rf_ring_fetch(view->ring, NULL, NULL, 0));
    for (const rf_block *block = route->queries; block < route->queries + route->query_blocks; block++) {
        const int64_t skip = rf_max(start - block->position, 0);
        if (skip >= block->rows) continue;
        RF_TRY(rf_ring_fetch(view->ring, host + bytes_of(q, block->position + skip - start),
                             rf_rows(view->q, block->row + skip, 0).data, bytes_of(q, block->rows - skip)));
    }
    RF_TRY(rf_ring_share(view->ring, host, bytes_of(q, q.rows)));
    return view->device->ops->upload(view->device, q.data, host, bytes_of(q, q.rows));
}

/* Attends the last queries to each own block alone, for the log of its sum of exp(score). */
static rf_status weigh_own_blocks(const rf_method_view *view, const rf_attention *whole, const scratch *s, int start) {
    const int queries = (int)s->q.rows, early = (int)rf_min(queries, RF_BLOCK_ROWS - start % RF_BLOCK_ROWS);
    const rf_block blocks[] = {{.position = start, .rows = early},
                               {.position = start + early, .rows = queries - early, .row = early}};
    RF_TRY(view->device->ops->upload(view->device, s->blocks, blocks, sizeof blocks));
    rf_attention call = {.head_dim = whole->head_dim,
                         .scale = whole->scale,
                         .window = whole->window,
                         .q = rf_split_heads(s->q, whole->head_dim),
                         .k = whole->k,
                         .v = whole->v,
                         .queries = {s->blocks, early < queries ? 2 : 1},
                         .span = RF_ALL_TILES,
                         .out = rf_split_heads(s->out, whole->head_dim)};
    for (int own = 0; own < whole->keys.count; own++) {
        call.keys = (rf_block_table){whole->keys.at + own, 1};
        call.lse = s->log_sums + (int64_t)own * queries * call.q.heads;
        RF_TRY(view->device->ops->attend(view->device, &call));
    }
    return RF_OK;
}

/* all: [the pack's blocks, readers], zeroed. A reader is one head of one query. */
static rf_status share_log_sums(const rf_method_view *view, const float *log_sums, int64_t readers, float *all) {
    const rf_route *route = view->route;
    const size_t bytes = (size_t)readers * sizeof(float);
    RF_TRY(rf_ring_fetch(view->ring, all, log_sums, (size_t)route->own_blocks * bytes));

    /* Spread the own blocks' rows to their places in the pack, from the back so that none is overwritten. */
    int own = route->own_blocks - 1;
    for (int index = route->blocks - 1; index >= 0; index--) {
        if (own >= 0 && route->own[own].position == route->pack->at[index].position) {
            memmove(all + index * readers, all + own * readers, bytes);
            own--;
        } else {
            memset(all + index * readers, 0, bytes);
        }
    }
    return rf_ring_share(view->ring, all, (size_t)route->blocks * bytes);
}

static void sum_shares(const float *log_sums, int blocks, int64_t readers, rf_spread *spread) {
    /* A softmax over the blocks gives each one's share of a reader's attention. */
    for (const float *reader = log_sums; reader < log_sums + readers; reader++) {
        double most = -INFINITY, sum = 0;
        for (int index = 0; index < blocks; index++) most = fmax(most, reader[index * readers]);
        for (int index = 0; index < blocks; index++) sum += exp(reader[index * readers] - most);
        for (int index = spread->first; index < spread->end; index++)
            spread->shares[index] += exp(reader[index * readers] - most) / sum;
    }

    /* Scale the shares of the blocks that could be dropped to a sum of 1. */
    double total = 0;
    for (int index = spread->first; index < spread->end; index++) total += spread->shares[index];
    for (int index = spread->first; index < spread->end; index++)
        spread->shares[index] = total > 0 ? spread->shares[index] / total : 0;
    if (!(total > 0)) spread->end = spread->first;
}

static rf_status measure(const rf_method_view *view, const rf_attention *call, const scratch *s, char *queries,
                         float *log_sums, rf_spread *spread) {
    const int start = view->route->pack->longest - (int)s->q.rows;
    const int64_t readers = s->q.rows * call->q.heads;
    RF_TRY(share_queries(view, start, s->q, queries));
    RF_TRY(weigh_own_blocks(view, call, s, start));
    RF_TRY(share_log_sums(view, s->log_sums, readers, log_sums));
    sum_shares(log_sums, view->route->blocks, readers, spread);
    return RF_OK;
}

rf_status rf_cut_spread(const rf_method_view *view, const rf_attention *call, int queries, int last,
                        rf_spread *spread) {
    const rf_pack *pack = view->route->pack;
    const int oldest_seen = call->window > 0 ? pack->longest - call->window : 0;
    *spread = (rf_spread){1, 1, NULL};
    RF_TRY(RF_NEW(spread->shares, pack->blocks));

    /* The range ends before the last tokens, and starts where the window does. */
    while (spread->end < pack->blocks && pack->at[spread->end].position + RF_BLOCK_ROWS <= pack->longest - last)
        spread->end++;
    while (spread->first < spread->end && pack->at[spread->first].position < oldest_seen) spread->first++;
    if (spread->first == spread->end) return RF_OK;

    scratch s;
    carve(view->config, view->device->dtype, view->route->own_blocks, queries, view->scratch, &s);
    char *rows = NULL;
    float *log_sums = NULL;
    RF_TRY(RF_NEW(rows, bytes_of(s.q, queries)));
    rf_status status = RF_NEW(log_sums, (int64_t)pack->blocks * queries * call->q.heads);
    if (log_sums) status = measure(view, call, &s, rows, log_sums, spread);
    free(rows);
    free(log_sums);
    return status;
}

/* From 0, where one block has it all, to 1, where all have the same. */
static double normalized_entropy(rf_spread spread) {
    double entropy = 0;
    for (const double *share = spread.shares + spread.first; share < spread.shares + spread.end; share++)
        entropy -= *share > 0 ? *share * log(*share) : 0;
    return entropy / log(spread.end - spread.first);
}

static int lighter_first(const void *a, const void *b) {
    const double *first = *(const double *const *)a, *second = *(const double *const *)b;
    if (*first != *second) return *first < *second ? -1 : 1;
    return (int)(first - second);
}

/* Drops the lightest for as long as the others hold `mass`. */
static rf_status drop_lightest(rf_spread spread, double mass, bool *dropped) {
    const int count = spread.end - spread.first;
    const double **ranked = NULL;
    RF_TRY(RF_NEW(ranked, count));
    for (int i = 0; i < count; i++) ranked[i] = &spread.shares[spread.first + i];
    qsort((void *)ranked, (size_t)count, sizeof *ranked, lighter_first);
    double lost = 0;
    for (int i = 0; i < count - 1; i++) {
        lost += *ranked[i];
        dropped[ranked[i] - spread.shares] = lost <= 1 - mass;
    }
    free((void *)ranked);
    return RF_OK;
}

static rf_status prune(const rf_method_view *view, const rf_choice *choice, const rf_attention *call, bool *dropped) {
    rf_spread spread;
    rf_status status = rf_cut_spread(view, call, (int)choice->keys[QUERIES], (int)choice->keys[LAST], &spread);
    if (status == RF_OK && spread.end - spread.first > 1 && normalized_entropy(spread) <= choice->keys[ENTROPY])
        status = drop_lightest(spread, choice->keys[MASS], dropped);
    free(spread.shares);
    return status;
}

/* Among the layers that have one before and one after. */
static bool is_peak(const rf_method_table *table, int layer) {
    const float *divergence = table->values;
    const int last = (int)table->shape[0] - 2;
    return layer >= 1 && layer <= last && divergence[layer] > divergence[layer - 1] &&
           (layer == last || divergence[layer] >= divergence[layer + 1]);
}

static bool cuts_after(const rf_choice *choice, int layer) {
    if (choice->keys[AFTER] > 0) return layer + 1 == (int)choice->keys[AFTER];
    if (!is_peak(choice->table, layer)) return false;

    /* It must be among the highest peaks. Of two equal ones, the earlier wins. */
    const float *divergence = choice->table->values;
    int higher = 0;
    for (int other = 0; other < choice->table->shape[0]; other++) {
        if (!is_peak(choice->table, other)) continue;
        if (divergence[other] > divergence[layer] || (divergence[other] == divergence[layer] && other < layer))
            higher++;
    }
    return higher < choice->keys[CUTS];
}

static bool calibrated(const rf_choice *choice) { return choice->keys[AFTER] == 0; }

static rf_status bind(rf_mix *mix, const rf_tables *tables, const rf_config *config) {
    const rf_method_table **table = &mix->of[RF_PRUNER].table;
    RF_TRY(rf_tables_find(tables, RF_CUT_TABLE, (int64_t[]){config->layers, 1, 1}, table));
    for (int layer = 0; layer < config->layers; layer++)
        if (is_peak(*table, layer)) return RF_OK;
    return rf_refuse(
        "it shows no layer to cut after, which takes three layers and samples of %d tokens. Calibrate on "
        "longer ones, or name the layer with --prune cut:after=N.",
        3 * RF_BLOCK_ROWS + RF_CUT_LAST);
}

static rf_status check(const rf_choice *choice) {
    if (choice->keys[QUERIES] <= choice->keys[LAST]) return RF_OK;
    return rf_refuse("cut's queries (%g) must be among the tokens that always stay. Lower it, or raise last (%g).",
                     choice->keys[QUERIES], choice->keys[LAST]);
}

const rf_method rf_cut_method = {
    .name = "cut",
    .kind = RF_PRUNER,
    .keys = {[CUTS] = {"cuts", 2, 1, RF_MOST_CUTS, true},
             [ENTROPY] = {"entropy", 0.95, 0, 1, false},
             [MASS] = {"mass", 0.9, 0, 1, false},
             [QUERIES] = {"queries", RF_CUT_QUERIES, 1, RF_BLOCK_ROWS, true},
             [LAST] = {"last", RF_CUT_LAST, 1, INT_MAX, true},
             [AFTER] = {"after", 0, 1, RF_MAX_LAYERS, true}},
    .whole = true,
    .check = check,
    .calibrated = calibrated,
    .bind = bind,
    .scratch_bytes = scratch_bytes,
    .cuts_after = cuts_after,
    .prune = prune,
};
