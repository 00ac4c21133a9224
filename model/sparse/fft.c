/* FFTSparse, a selector. It pools Q by block and K by tile, and scores each lag between blocks by the mean of the
 * pooled products along its diagonal, all at once by FFT. A head whose products vary little along diagonals is a stripe
 * head, and keeps its best lags and columns. Any other keeps the `top` share of each pooled row. All keep the first
 * blocks and those before the diagonal, an `edge` share of the length each, and at least `local` tokens there.
 *
 * Every rank gets all pooled keys. The queries of each KV head go to one rank, whose host threads look for stripes, so
 * that only its marks travel on. Whatever grows with the square of the length runs on the device. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/fourier.h"
#include "base/sizes.h"
#include "model/sparse/method.h"

enum { TOP, RATIO, SPREAD, COLUMNS, EDGE, LOCAL };
enum { CHUNK = 64, MOST_THREADS = 16, SAMPLED_DIAGONALS = 8, SAMPLES_EACH = 64 };

static int share_of(double share, int count) { return (int)ceil(share * count - 1e-6); }

typedef struct {
    double score;
    int block;
} column;

/* One head's pooled sequence, by block. */
typedef struct {
    int blocks, dim, last_lag;
    const int32_t *present; /* zero for a block that a pruner has dropped, whose rows are zero too */
    const float *pairs;     /* of blocks, at each lag */
    float *q, *k;           /* [blocks, dim] */
    float *spectra, *lags;
    column *columns;
} head;

static double dot(const float *a, const float *b, int dim) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < dim; c++) sum += a[c] * b[c];
    return sum;
}

/* A lag that no pair of blocks has scores NaN, which no comparison passes. */
static void score_lags(const head *h) {
    float *q = h->spectra, *k = q + rf_fourier_length(h->blocks) * h->dim;
    memcpy(q, h->q, (size_t)h->blocks * (size_t)h->dim * sizeof(float));
    memcpy(k, h->k, (size_t)h->blocks * (size_t)h->dim * sizeof(float));
    rf_correlate(h->lags, q, k, h->blocks, h->dim);
    for (int lag = 0; lag < h->blocks; lag++) h->lags[lag] = h->pairs[lag] > 0 ? h->lags[lag] / h->pairs[lag] : NAN;
}

/* How far products lie from their lag's score, as a root mean square, on diagonals of the nearer half. */
static double variation(const head *h) {
    double squares = 0, count = 0;
    for (int i = 0; i < SAMPLED_DIAGONALS; i++) {
        const int lag = 1 + i * (h->last_lag / 2) / SAMPLED_DIAGONALS;
        for (int64_t block = lag; block < h->blocks; block += rf_ceil_div(h->blocks, SAMPLES_EACH)) {
            if (!h->present[block] || !h->present[block - lag]) continue;
            const double off = dot(h->q + block * h->dim, h->k + (block - lag) * h->dim, h->dim) - h->lags[lag];
            squares += off * off, count++;
        }
    }
    return count > 0 ? sqrt(squares / count) : INFINITY;
}

static int stronger_first(const void *a, const void *b) {
    const column *first = a, *second = b;
    return first->score != second->score ? (first->score > second->score ? -1 : 1) : second->block - first->block;
}

/* A column's score is its mean product with the later blocks that see it. */
static void mark_columns(const head *h, double share, uint8_t *marks) {
    float *later = memset(h->spectra, 0, (size_t)h->dim * sizeof(float));
    int viewers = 0, count = 0;
    for (int64_t block = h->blocks - 2; block >= 0; block--) {
        const int64_t joins = block + 1, leaves = joins + h->last_lag;
        for (int c = 0; c < h->dim; c++)
            later[c] += h->q[joins * h->dim + c] - (leaves < h->blocks ? h->q[leaves * h->dim + c] : 0);
        viewers += (h->present[joins] != 0) - (leaves < h->blocks && h->present[leaves]);
        if (h->present[block] && viewers > 0)
            h->columns[count++] = (column){dot(later, h->k + block * h->dim, h->dim) / viewers, (int)block};
    }
    qsort(h->columns, (size_t)count, sizeof(column), stronger_first);
    for (int i = 0; i < share_of(share, count); i++) marks[h->columns[i].block] |= RF_COLUMN;
}

/* Adding a constant to all scores changes no softmax, so they are measured from the worst lag's. */
static void mark_stripes(const head *h, const double *keys, uint8_t *marks) {
    score_lags(h);
    double best = -INFINITY, worst = INFINITY;
    for (int lag = 1; lag <= h->last_lag; lag++) best = fmax(best, h->lags[lag]), worst = fmin(worst, h->lags[lag]);
    if (!(variation(h) < keys[SPREAD] * (best - worst))) return;
    marks[0] = RF_LAG;
    for (int lag = 1; lag <= h->last_lag; lag++)
        if (h->lags[lag] - worst >= keys[RATIO] * (best - worst)) marks[lag] = RF_LAG;
    mark_columns(h, keys[COLUMNS], marks);
}

/* Pooled rows are in the device's type. */
typedef struct {
    rf_tensor q, own_k; /* grouped, as kernels/selection.h says */
    rf_tensor k;        /* [KV heads, tiles] */
    float *bias;        /* [tiles]: -infinity where a pruner has dropped the tile */
    uint8_t *marks;     /* [heads, blocks] */
} pooled;

typedef struct {
    const rf_method_view *view;
    const rf_attention *call;
    const double *keys;
    int blocks, group;
    size_t row_bytes;
    pooled device, host;
    float *scores; /* on the device, a chunk's */

    int32_t *places; /* [blocks]: 1 + the block's place among its rank's, times the ring's size, + its ring rank */
    float *pairs;
    int most;      /* blocks on any rank */
    char *inbox;   /* [ring_size, CHUNK, group] rows */
    char *judged;  /* the queries of this rank's KV heads: [those, blocks, group] rows */
    char *threads; /* a head for each */
} selection;

static pooled carve_pooled(rf_arena *arena, const rf_config *config, const rf_method_shape *shape, int64_t blocks) {
    const int64_t tiles_each = (int64_t)RF_TILES_PER_BLOCK * config->kv_heads, own = shape->own_blocks;
    pooled rows;
    rows.q = rf_arena_matrix(arena, shape->dtype, own * config->heads, config->head_dim);
    rows.own_k = rf_arena_matrix(arena, shape->dtype, own * tiles_each, config->head_dim);
    rows.k = rf_arena_matrix(arena, shape->dtype, blocks * tiles_each, config->head_dim);
    rows.bias = rf_arena_take(arena, (size_t)blocks * RF_TILES_PER_BLOCK * sizeof(float));
    rows.marks = rf_arena_take(arena, (size_t)(blocks * config->heads));
    return rows;
}

static size_t carve_head(void *base, head *h) {
    rf_arena arena = {base, 0};
    h->q = rf_arena_matrix(&arena, RF_F32, h->blocks, h->dim).data;
    h->k = rf_arena_matrix(&arena, RF_F32, h->blocks, h->dim).data;
    h->spectra = rf_arena_matrix(&arena, RF_F32, 2 * rf_fourier_length(h->blocks), h->dim).data;
    h->lags = rf_arena_matrix(&arena, RF_F32, 1, rf_max(h->blocks, h->dim)).data; /* at first, a row of K */
    h->columns = rf_arena_take(&arena, (size_t)h->blocks * sizeof(column));
    return arena.used;
}

static selection carve_device(rf_arena *arena, const rf_config *config, const rf_method_shape *shape) {
    selection s = {.blocks = (int)rf_ceil_div(shape->longest, RF_BLOCK_ROWS),
                   .group = config->heads / config->kv_heads,
                   .row_bytes = (size_t)config->head_dim * rf_dtype_bytes(shape->dtype)};
    const int64_t rows = rf_min(shape->own_blocks, CHUNK) * config->heads;
    s.device = carve_pooled(arena, config, shape, s.blocks);
    s.scores = rf_arena_matrix(arena, RF_F32, rows, (int64_t)s.blocks * RF_TILES_PER_BLOCK).data;
    return s;
}

static size_t carve_host(rf_arena arena, const rf_config *config, const rf_method_shape *shape, selection *s) {
    const int64_t heads = rf_ceil_div(config->kv_heads, shape->ring_size) * s->group;
    const size_t head_bytes = carve_head(NULL, &(head){.blocks = s->blocks, .dim = config->head_dim});
    s->host = carve_pooled(&arena, config, shape, s->blocks);
    s->places = rf_arena_take(&arena, (size_t)s->blocks * sizeof *s->places);
    s->pairs = rf_arena_take(&arena, (size_t)s->blocks * sizeof *s->pairs);
    s->inbox = rf_arena_take(&arena, (size_t)shape->ring_size * CHUNK * (size_t)s->group * s->row_bytes);
    s->judged = rf_arena_take(&arena, (size_t)(heads * s->blocks) * s->row_bytes);
    s->threads = rf_arena_take(&arena, (size_t)rf_min(heads, MOST_THREADS) * head_bytes);
    return arena.used;
}

/* The CPU, the one fp32 device, has no other memory than the host's. So there the host's part is in the workspace. */
static size_t scratch_bytes(const rf_config *config, const rf_method_shape *shape) {
    rf_arena arena = {0};
    selection s = carve_device(&arena, config, shape);
    return shape->dtype == RF_F32 ? carve_host(arena, config, shape, &s) : arena.used;
}

static rf_status pool(const selection *s, rf_heads x, int run, int group, rf_tensor out, rf_tensor host) {
    rf_device *device = s->view->device;
    RF_TRY(device->ops->summarize(
        device, &(rf_summary){RF_MEAN, run, s->call->head_dim, group, x, s->call->queries, out.data}));
    return rf_ring_fetch(s->view->ring, host.data, out.data, (size_t)out.rows * s->row_bytes);
}

static rf_status share_keys(selection *s) {
    const rf_route *route = s->view->route;
    memset(s->host.k.data, 0, (size_t)(s->inbox - (char *)s->host.k.data)); /* the marks, places and pairs too */
    for (int own = 0; own < route->own_blocks; own++) {
        const int block = route->own[own].position / RF_BLOCK_ROWS;
        s->places[block] = 1 + own * route->ring_size + route->ring_rank;
        for (int64_t kv_head = 0; kv_head < s->call->k.heads; kv_head++)
            memcpy(rf_rows(s->host.k, (kv_head * s->blocks + block) * RF_TILES_PER_BLOCK, 0).data,
                   rf_rows(s->host.own_k, (kv_head * route->own_blocks + own) * RF_TILES_PER_BLOCK, 0).data,
                   RF_TILES_PER_BLOCK * s->row_bytes);
    }
    RF_TRY(rf_ring_share(s->view->ring, s->places, (size_t)s->blocks * sizeof *s->places));
    RF_TRY(rf_ring_share(s->view->ring, s->host.k.data, (size_t)s->host.k.rows * s->row_bytes));
    for (int block = 0; block < s->blocks; block++) {
        s->most = (int)rf_max(s->most, rf_ceil_div(s->places[block], route->ring_size));
        for (int t = 0; t < RF_TILES_PER_BLOCK; t++)
            s->host.bias[block * RF_TILES_PER_BLOCK + t] = s->places[block] ? 0 : -INFINITY;
        for (int lag = 0; s->places[block] && lag < s->blocks - block; lag++)
            s->pairs[lag] += s->places[block + lag] ? 1.F : 0.F;
    }
    return RF_OK;
}

/* KV head h is judged by ring rank h % ranks. This brings it a chunk of every rank's blocks. */
static rf_status gather_queries(const selection *s, int kv_head, int first) {
    const rf_group *group = &s->view->ring->group;
    const int64_t ring_size = group->ring_size, own = s->call->queries.count, count = rf_min(CHUNK, s->most - first);
    const size_t bytes = (size_t)s->group * s->row_bytes, each = (size_t)count * bytes;
    char *mine = s->inbox + (size_t)group->ring_rank * each;
    if (first < own)
        memcpy(mine, rf_rows(s->host.q, (kv_head * own + first) * s->group, 0).data,
               (size_t)rf_min(count, own - first) * bytes);
    RF_TRY(rf_group_gather(group, (int)(kv_head % ring_size), mine, s->inbox, each));
    for (int block = 0; block < s->blocks && kv_head % ring_size == group->ring_rank; block++) {
        const int64_t place = s->places[block] - 1 - first * ring_size;
        if (place >= 0 && place < count * ring_size)
            memcpy(s->judged + (size_t)(kv_head / ring_size * s->blocks + block) * bytes,
                   s->inbox + (size_t)(place % ring_size * count + place / ring_size) * bytes, bytes);
    }
    return RF_OK;
}

static void read_head(const selection *s, int number, const head *h) {
    const int64_t ring_size = s->view->ring->group.ring_size, kv_head = number / s->group;
    const rf_dtype dtype = s->host.k.dtype;
    for (int64_t block = 0; block < s->blocks; block++) {
        if (!s->places[block]) continue;
        const int64_t row = (kv_head / ring_size * s->blocks + block) * s->group + number % s->group;
        rf_convert(h->q + block * h->dim, RF_F32, s->judged + (size_t)row * s->row_bytes, dtype, (size_t)h->dim);
        for (int t = 0; t < RF_TILES_PER_BLOCK; t++) {
            const rf_tensor tile = rf_rows(s->host.k, (kv_head * s->blocks + block) * RF_TILES_PER_BLOCK + t, 1);
            rf_convert(h->lags, RF_F32, tile.data, dtype, (size_t)h->dim);
            for (int c = 0; c < h->dim; c++) h->k[block * h->dim + c] += h->lags[c] / RF_TILES_PER_BLOCK;
        }
    }
}

/* Each thread takes every so many of this rank's heads. */
static void judge_heads(const selection *s) {
    const rf_group *group = &s->view->ring->group;
    const int window = s->call->window, reach = window ? (int)rf_ceil_div(window - 1, RF_BLOCK_ROWS) : s->blocks;
    const int heads = (int)rf_ceil_div(s->call->k.heads - group->ring_rank, group->ring_size) * s->group;
    const int threads = (int)rf_max(1, rf_min(rf_min(s->view->device->host_threads, MOST_THREADS), heads));
    head h = {.blocks = s->blocks,
              .dim = s->call->head_dim,
              .last_lag = (int)rf_min(reach, s->blocks - 1),
              .present = s->places,
              .pairs = s->pairs};
    const size_t bytes = carve_head(NULL, &h);
#pragma omp parallel for num_threads(threads) firstprivate(h)
    for (int thread = 0; thread < threads; thread++) {
        for (int i = thread; i < heads; i += threads) {
            const int number = (i / s->group * group->ring_size + group->ring_rank) * s->group + i % s->group;
            carve_head(memset(s->threads + (size_t)thread * bytes, 0, bytes), &h);
            read_head(s, number, &h);
            mark_stripes(&h, s->keys, s->host.marks + (int64_t)number * s->blocks);
        }
    }
}

static rf_status list_chunk(const selection *s, int first) {
    rf_device *device = s->view->device;
    const rf_attention *call = s->call;
    const int count = (int)rf_min(CHUNK, call->queries.count - first), tiles = s->blocks * RF_TILES_PER_BLOCK;
    const int edge = share_of(s->keys[EDGE], s->blocks) * RF_TILES_PER_BLOCK;
    const int local = (int)rf_max(edge, rf_ceil_div((int64_t)s->keys[LOCAL], RF_TILE_KEYS));
    const rf_tensor scores = rf_matrix(s->scores, RF_F32, (int64_t)count * s->group, tiles);
    for (int kv_head = 0; kv_head < call->k.heads; kv_head++) {
        const int64_t row = rf_grouped_row(call->queries.count, s->group, first, kv_head * s->group);
        RF_TRY(device->ops->linear(device, rf_rows(scores, kv_head * scores.rows, scores.rows),
                                   rf_rows(s->device.q, row, scores.rows),
                                   rf_rows(s->device.k, (int64_t)kv_head * tiles, tiles), s->device.bias, false));
    }
    const rf_ranking ranking = {.heads = call->q.heads,
                                .group = s->group,
                                .window = call->window,
                                .queries = {call->queries.at + first, count},
                                .band = {edge, local},
                                .scores = s->scores,
                                .tiles = tiles,
                                .share = s->keys[TOP],
                                .marks = s->device.marks,
                                .list = s->view->list + (int64_t)first * call->q.heads * s->view->list_words,
                                .words = s->view->list_words};
    return device->ops->list_best(device, &ranking);
}

static rf_status decide(selection *s) {
    rf_device *device = s->view->device;
    const size_t marks = (size_t)s->blocks * (size_t)s->call->q.heads;
    RF_TRY(pool(s, s->call->q, RF_BLOCK_ROWS, s->group, s->device.q, s->host.q));
    RF_TRY(pool(s, s->call->k, RF_TILE_KEYS, 1, s->device.own_k, s->host.own_k));
    RF_TRY(share_keys(s));
    for (int kv_head = 0; kv_head < s->call->k.heads; kv_head++)
        for (int first = 0; first < s->most; first += CHUNK) RF_TRY(gather_queries(s, kv_head, first));
    judge_heads(s);
    RF_TRY(rf_ring_share(s->view->ring, s->host.marks, marks));

    /* The keys, the bias and the marks lie together on both sides. */
    const size_t bytes = (size_t)((char *)s->host.marks - (char *)s->host.k.data) + marks;
    RF_TRY(device->ops->upload(device, s->device.k.data, s->host.k.data, bytes));
    for (int first = 0; first < s->call->queries.count; first += CHUNK) RF_TRY(list_chunk(s, first));
    return RF_OK;
}

static rf_status select_tiles(const rf_method_view *view, const rf_choice *choice, const rf_attention *call) {
    rf_arena arena = {view->scratch, 0};
    selection s = carve_device(&arena, view->config, &view->shape);
    s.view = view;
    s.call = call;
    s.keys = choice->keys;

    char *beside_gpu = NULL;
    if (view->shape.dtype != RF_F32) {
        RF_TRY(RF_NEW(beside_gpu, carve_host((rf_arena){0}, view->config, &view->shape, &s)));
        arena = (rf_arena){beside_gpu, 0};
    }
    carve_host(arena, view->config, &view->shape, &s);
    const rf_status status = decide(&s);
    free(beside_gpu);
    return status;
}

/* It varies with the length and the device. */
static double overhead(const rf_choice *choice) {
    (void)choice;
    return 0.01;
}

const rf_method rf_fft_method = {
    .name = "fft",
    .kind = RF_SELECTOR,
    .keys = {[TOP] = {"top", 0.2, 0, 1, false},
             [RATIO] = {"ratio", 0.8, 0, 1, false},
             [SPREAD] = {"spread", 0.1, 0, 100, false},
             [COLUMNS] = {"columns", 0.05, 0, 1, false},
             [EDGE] = {"edge", 0.01, 0, 1, false},
             [LOCAL] = {"local", 1024, 0, INT_MAX, true}},
    .whole = true,
    .scratch_bytes = scratch_bytes,
    .select = select_tiles,
    .overhead = overhead,
};
