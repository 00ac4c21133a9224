/* Times the batch planner, and prints what its cost model predicts for each grouping. See docs/performance.md. */
#include <math.h>
#include <stdio.h>
#include <time.h>

#include "base/random.h"
#include "base/sizes.h"
#include "scheduler/batch.h"

enum { MOST_ITEMS = 100000, MOST_RANKS = 1024, SEEDS = 5, LONGEST = 128 << 10 };

/* Llama-3.1-8B in bf16: hidden 4,096, MLP 14,336, 32 query heads and 8 KV heads of 128. */
static const rf_job_cost LLAMA = {.work = {2.0 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 4 * 4096, 0},
                                  .layers = 32,
                                  .kv_per_token = 2.0 * 4096 * 2 * 1024,
                                  .q_per_token = 2.0 * 4096 * 4096,
                                  .row_bytes = 2 * 1024 * 2};

typedef struct {
    int requests, h100s, a6000s;
    double link; /* GB/s */
} setting;

/* Lengths are log-normal about a median of 2K: one in seven is over 10K, and one in thirty over 32K. */
static rf_batch make_batch(setting s, int seed, rf_grouping grouping) {
    static rf_batch_item items[MOST_ITEMS];
    static rf_capability capabilities[MOST_RANKS];
    static int most[MOST_RANKS];
    for (int i = 0; i < s.requests; i++) {
        const double tokens = ceil(fmin(2048 * exp(1.5 * rf_random_normal((uint64_t)seed, (uint64_t)i)), LONGEST));
        items[i] = (rf_batch_item){1, (int)ceil(tokens / RF_BLOCK_ROWS), tokens, tokens * (tokens + 1) / 2};
    }
    for (int rank = 0; rank < s.h100s + s.a6000s; rank++) {
        capabilities[rank] = rank < s.h100s ? (rf_capability){600e12, 700e12, 0} : (rf_capability){110e12, 125e12, 0};
        most[rank] = 2 * LONGEST / RF_BLOCK_ROWS; /* either card holds as much */
    }
    return (rf_batch){.items = items,
                      .item_count = s.requests,
                      .ring_size = s.h100s + s.a6000s,
                      .model.capabilities = capabilities,
                      .model.most_blocks = most,
                      .model.most_alone = most,
                      .model.cost = LLAMA,
                      .model.link = {s.link * 1e9, 20e-6},
                      .most_requests = 1024,
                      .blocks_per_rank = 128,
                      .grouping = grouping};
}

static double predict(const rf_batch *batch) {
    rf_assignment plan;
    if (rf_assign_batch(batch, &plan) != RF_OK) fprintf(stderr, "%s\n", rf_last_error()), exit(1);
    const double seconds = plan.seconds;
    rf_assignment_free(&plan);
    return seconds;
}

static double ideal_seconds(const rf_batch *batch) {
    const rf_batch_ring all = rf_batch_ring_at(&batch->model, 0, batch->ring_size);
    double seconds = 0;
    for (int item = 0; item < batch->item_count; item++) {
        const rf_batch_load load = rf_batch_load_of(&batch->model, &batch->items[item]);
        seconds += rf_batch_ideal_seconds(&batch->model, &load, &all);
    }
    return seconds;
}

static int longest_first(const void *a, const void *b) {
    return (int)(((const rf_batch_item *)b)->tokens - ((const rf_batch_item *)a)->tokens);
}

/* Fixed rings of `width` ranks. Each request, longest first, goes to the ring that would finish it soonest. */
static double fixed_rings_seconds(const rf_batch *batch, int width) {
    static rf_batch_item sorted[MOST_ITEMS], own[MOST_ITEMS];
    static int owner[MOST_ITEMS];
    rf_batch part = *batch;
    for (int i = 0; i < batch->item_count; i++) sorted[i] = batch->items[i];
    qsort(sorted, (size_t)batch->item_count, sizeof *sorted, longest_first);
    part.items = sorted;
    double busy[MOST_RANKS] = {0}, seconds = 0;
    for (int i = 0; i < batch->item_count; i++) {
        const rf_batch_load load = rf_batch_load_of(&part.model, &part.items[i]);
        double soonest = INFINITY;
        for (int first = 0; first < batch->ring_size; first += width) {
            const rf_batch_ring ring = rf_batch_ring_at(&batch->model, first, width);
            const double end = busy[first] + rf_batch_seconds(&batch->model, &load, &ring);
            if (end < soonest) soonest = end, owner[i] = first;
        }
        busy[owner[i]] = soonest;
    }
    part.items = own, part.ring_size = width, part.grouping = RF_ONE_RING;
    for (int first = 0; first < batch->ring_size; first += width) {
        part.model.capabilities = batch->model.capabilities + first;
        part.item_count = 0;
        for (int i = 0; i < batch->item_count; i++)
            if (owner[i] == first) own[part.item_count++] = sorted[i];
        seconds = fmax(seconds, predict(&part));
    }
    return seconds;
}

static void print_setting(setting s) { printf("%8d %5d %6d %5.0f", s.requests, s.h100s, s.a6000s, s.link); }

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static void time_planner(setting s) {
    double slowest = 0;
    for (int seed = 0; seed < (s.requests < MOST_ITEMS ? SEEDS : 1); seed++) {
        const rf_batch batch = make_batch(s, seed, RF_FLEXIBLE);
        const double start = cpu_seconds();
        predict(&batch);
        slowest = fmax(slowest, cpu_seconds() - start);
    }
    print_setting(s);
    printf(" %9.1f\n", 1e3 * slowest);
}

/* Geometric means over the seeds. The best width of fixed rings is chosen batch by batch. */
static void compare(setting s) {
    double logs[5] = {0};
    for (int seed = 0; seed < SEEDS; seed++) {
        double seconds[3] = {0};
        rf_batch batch = make_batch(s, seed, RF_FLEXIBLE);
        for (; batch.grouping <= RF_PER_RANK; batch.grouping++) seconds[batch.grouping] = predict(&batch);
        const double flexible = seconds[RF_FLEXIBLE], ring = seconds[RF_ONE_RING], rank = seconds[RF_PER_RANK];
        double fixed = fmin(ring, rank);
        for (int width = 2; width < batch.ring_size; width *= 2)
            fixed = fmin(fixed, fixed_rings_seconds(&batch, width));
        const double row[] = {flexible, flexible / ideal_seconds(&batch), ring / flexible, rank / flexible,
                              fixed / flexible};
        for (size_t i = 0; i < RF_COUNT(row); i++) logs[i] += log(row[i]) / SEEDS;
    }
    print_setting(s);
    for (size_t i = 0; i < RF_COUNT(logs); i++) printf(" %9.2f", exp(logs[i]));
    printf("\n");
}

int main(void) {
    const setting timed[] = {{100, 64, 0, 25},    {1000, 64, 0, 25},     {1000, 32, 32, 25},
                             {1000, 1024, 0, 25}, {100000, 1024, 0, 25}, {100000, 512, 512, 25}};
    printf("Measured: the CPU time to plan, for the slowest seed\nrequests H100s A6000s  GB/s        ms\n");
    for (size_t i = 0; i < RF_COUNT(timed); i++) time_planner(timed[i]);

    const int clusters[][2] = {{8, 0}, {16, 0}, {32, 0}, {64, 0}, {8, 8}};
    const setting loads[] = {
        {.requests = 128, .link = 25}, {.requests = 128, .link = 200}, {.requests = 1000, .link = 25}};
    printf(
        "\nPredicted: flexible rings' seconds, those over the ideal, and their speed-up over each baseline\n"
        "requests H100s A6000s  GB/s   seconds   / ideal  one-ring  per-rank     fixed\n");
    for (size_t l = 0; l < RF_COUNT(loads); l++)
        for (size_t c = 0; c < RF_COUNT(clusters); c++)
            compare((setting){loads[l].requests, clusters[c][0], clusters[c][1], loads[l].link});
    return 0;
}
