#include <limits.h>
#include <math.h>
#include <stdbool.h>

#include "base/random.h"
#include "base/sizes.h"
#include "scheduler/batch.h"
#include "tests/unit.h"

enum { MOST_ITEMS = 400, MOST_RANKS = 24, SMALL_ITEMS = 6, SMALL_RANKS = 5 };

typedef struct {
    rf_batch batch;
    rf_batch_item items[MOST_ITEMS];
    rf_capability capabilities[MOST_RANKS];
    int most_blocks[MOST_RANKS], most_alone[MOST_RANKS];
    uint64_t seed, draws;
} example;

static int between(example *e, int low, int high) {
    return low + (int)(rf_random_bits(e->seed, e->draws++) % (uint64_t)(high - low + 1));
}

static rf_batch_item prompt(int tokens) {
    return (rf_batch_item){1, (int)rf_ceil_div(tokens, RF_BLOCK_ROWS), tokens, tokens * (tokens + 1.0) / 2};
}

/* Equal ranks with ample memory, and no items yet. */
static void make_plain(example *e, int items, int ring_size) {
    *e = (example){0};
    e->batch = (rf_batch){.items = e->items,
                          .item_count = items,
                          .ring_size = ring_size,
                          .model.capabilities = e->capabilities,
                          .model.most_blocks = e->most_blocks,
                          .model.most_alone = e->most_alone,
                          .model.cost = {{4e8, 16384, 0}, 32, 2e7, 3e7, 0, 4096},
                          .model.link = {25e9, 20e-6},
                          .most_requests = 16,
                          .blocks_per_rank = 32};
    for (int rank = 0; rank < ring_size; rank++) {
        e->capabilities[rank] = (rf_capability){335e12, 700e12, 0};
        e->most_blocks[rank] = e->most_alone[rank] = INT_MAX;
    }
}

/* Ranks of one kind, two kinds or all different; memory ample or tight; items plain, shared or partly cached. */
static void make_random(example *e, uint64_t seed, int most_items, int most_ranks) {
    e->seed = seed, e->draws = 0;
    const int items = between(e, (most_items + 1) / 2, most_items), ring_size = between(e, 2, most_ranks);
    make_plain(e, items, ring_size);
    e->seed = seed, e->draws = 2;
    e->batch.model.link = (rf_link_rate){3e9 * (1 << between(e, 0, 7)), 10e-6 * between(e, 0, 5)};
    e->batch.most_requests = between(e, 1, 8);
    e->batch.blocks_per_rank = 1 << between(e, 1, 8);
    e->batch.model.cost.head_per_token = 1e9 * between(e, 0, 1);
    const int top = between(e, 8, 16), bottom = between(e, 5, top);
    for (int i = 0; i < items; i++) {
        const int scale = 1 << between(e, bottom, top);
        rf_batch_item *item = &e->items[i];
        *item = prompt(between(e, scale, 2 * scale));
        if (between(e, 0, 7) == 0) item->requests += 2, item->blocks += 2, item->tokens += 200;
        if (between(e, 0, 7) == 0) item->blocks += 10, item->pairs += item->tokens * 10 * RF_BLOCK_ROWS;
    }
    const bool tight = between(e, 0, 2) == 0;
    for (int rank = 0; rank < ring_size; rank++) {
        if (seed % 3 == 1 && between(e, 0, 1)) e->capabilities[rank] = (rf_capability){110e12, 125e12, 0};
        if (seed % 3 == 2)
            e->capabilities[rank] = (rf_capability){1e12 * between(e, 100, 400), 1e12 * between(e, 200, 700), 0};
        if (!tight) continue;
        e->most_blocks[rank] = between(e, 0, 2 << (top - 7));
        e->most_alone[rank] = e->most_blocks[rank] + between(e, 0, 1 << (top - 8));
    }
}

static int64_t capacity(const rf_batch *batch, int first, int ring_size) {
    int64_t blocks = 0;
    for (int rank = first; rank < first + ring_size; rank++) blocks += batch->model.most_blocks[rank];
    return ring_size == 1 ? batch->model.most_alone[first] : blocks;
}

/* 0 if no ring holds them. */
static int fewest_ranks(const rf_batch *batch, int64_t blocks) {
    for (int ring_size = 1; ring_size <= batch->ring_size; ring_size++)
        for (int first = 0; first + ring_size <= batch->ring_size; first++)
            if (blocks <= capacity(batch, first, ring_size)) return ring_size;
    return 0;
}

/* The time of a task, or infinity if it breaks a rule. */
static double task_seconds(const rf_batch *batch, const int *items, int count, int first, int ring_size) {
    rf_batch_load load = {0};
    for (int i = 0; i < count; i++) {
        const rf_batch_load one = rf_batch_load_of(&batch->model, &batch->items[items[i]]);
        load = rf_batch_load_join(&load, &one);
        const int fewest = fewest_ranks(batch, one.blocks);
        if (batch->grouping == RF_PER_RANK && fewest > 0 && ring_size != fewest) return INFINITY;
    }
    const bool on_all = ring_size == batch->ring_size, one_ring = batch->grouping == RF_ONE_RING;
    const bool to_refuse = count == 1 && on_all && (one_ring || fewest_ranks(batch, load.blocks) == 0);
    if ((one_ring && !on_all) || (load.blocks > capacity(batch, first, ring_size) && !to_refuse)) return INFINITY;
    if (count > 1 &&
        (load.requests > batch->most_requests || load.blocks > (int64_t)batch->blocks_per_rank * ring_size))
        return INFINITY;
    const rf_batch_ring ring = rf_batch_ring_at(&batch->model, first, ring_size);
    return rf_batch_seconds(&batch->model, &load, &ring);
}

/* Plans, and checks all that batch.h promises of a plan. */
static rf_assignment checked_plan(const rf_batch *batch) {
    rf_assignment plan;
    assert_ok(rf_assign_batch(batch, &plan));
    double free_at[MOST_RANKS] = {0}, last = 0;
    int seen[MOST_ITEMS] = {0}, entries = 0;
    for (const rf_task *task = plan.tasks; task < plan.tasks + plan.task_count; task++) {
        assert_in_range(task->ring_size, 1, batch->ring_size);
        assert_in_range(task->first_ring_rank, 0, batch->ring_size - task->ring_size);
        assert_int_equal(task->first, entries);
        assert_in_range(task->count, 1, batch->item_count - entries);
        entries += task->count;
        const int *items = plan.items + task->first;
        for (int i = 0; i < task->count; i++) {
            assert_in_range(items[i], i > 0 ? items[i - 1] + 1 : 0, batch->item_count - 1);
            assert_int_equal(seen[items[i]]++, 0);
        }
        double start = 0;
        for (int rank = task->first_ring_rank; rank < task->first_ring_rank + task->ring_size; rank++)
            start = fmax(start, free_at[rank]), free_at[rank] = task->end;
        const double seconds = task_seconds(batch, items, task->count, task->first_ring_rank, task->ring_size);
        assert_true(task->start == start);
        assert_true(fabs(task->end - start - seconds) <= 1e-9 * task->end);
        last = fmax(last, task->end);
    }
    assert_int_equal(entries, batch->item_count);
    assert_true(plan.seconds == last);
    return plan;
}

static double planned_seconds(rf_batch batch, rf_grouping grouping) {
    batch.grouping = grouping;
    rf_assignment plan = checked_plan(&batch);
    const double seconds = plan.seconds;
    rf_assignment_free(&plan);
    return seconds;
}

/* Every way to split the items into tasks, give each a ring, and order them. */
typedef struct {
    int ring_size;
    double seconds[1 << SMALL_ITEMS][SMALL_RANKS][SMALL_RANKS]; /* by set of items, first rank and last rank */
    double weights[SMALL_RANKS];                                /* any would do */
    double area[1 << SMALL_ITEMS]; /* the least weighted rank-seconds that a set takes, in any tasks */
    double best;
} exhaustive;

/* Any plan can be listed by start, and then by first rank, so no other order is tried. */
static void try_all(exhaustive *x, unsigned left, const double *free_at, double last_start, int last_first,
                    double end) {
    if (left == 0) x->best = fmin(x->best, end);
    double area = 0;
    for (int s = 0; s < x->ring_size; s++) area += x->weights[s] * (x->best - rf_greater(free_at[s], last_start));
    if (left == 0 || area < x->area[left]) return;
    for (int first = 0; first < x->ring_size; first++) {
        double start = 0;
        for (int last = first; last < x->ring_size; last++) {
            start = rf_greater(start, free_at[last]);
            if (start < last_start || (start == last_start && first <= last_first)) continue;
            for (unsigned set = left; set > 0; set = (set - 1) & left) {
                const double done = start + x->seconds[set][first][last];
                if (done >= x->best || end >= x->best) continue;
                double next[SMALL_RANKS] = {0};
                for (int s = 0; s < x->ring_size; s++) next[s] = s >= first && s <= last ? done : free_at[s];
                try_all(x, left & ~set, next, start, first, rf_greater(end, done));
            }
        }
    }
}

/* The least time below `bound`, or `bound`. */
static double optimum(const rf_batch *batch, double bound) {
    static exhaustive x;
    x.ring_size = batch->ring_size, x.best = bound;
    for (int rank = 0; rank < x.ring_size; rank++) x.weights[rank] = batch->model.capabilities[rank].projection;
    for (unsigned set = 1; set < 1U << batch->item_count; set++) {
        int items[SMALL_ITEMS], count = 0;
        for (int i = 0; i < batch->item_count; i++)
            if (set >> i & 1) items[count++] = i;
        x.area[set] = INFINITY;
        for (int first = 0; first < x.ring_size; first++) {
            double weight = 0;
            for (int last = first; last < x.ring_size; last++) {
                x.seconds[set][first][last] = task_seconds(batch, items, count, first, last - first + 1);
                weight += x.weights[last];
                x.area[set] = fmin(x.area[set], weight * x.seconds[set][first][last]);
            }
        }
        for (unsigned part = (set - 1) & set; part > 0; part = (part - 1) & set)
            x.area[set] = fmin(x.area[set], x.area[part] + x.area[set & ~part]);
    }
    try_all(&x, (1U << batch->item_count) - 1, (double[SMALL_RANKS]){0}, 0, -1, 0);
    return x.best;
}

static void small_plans_are_within_5_percent_of_the_best(void **state) {
    (void)state;
    enum { CASES = 180 };
    double worst = 0, sum = 0;
    for (int seed = 0; seed < CASES; seed++) {
        example e;
        make_random(&e, (uint64_t)seed, SMALL_ITEMS, SMALL_RANKS);
        const double seconds = planned_seconds(e.batch, RF_FLEXIBLE),
                     ratio = seconds / optimum(&e.batch, 1.001 * seconds);
        if (!(ratio > 1 - 1e-9 && ratio <= 1.05)) fail_msg("seed %d: %.4f times the best", seed, ratio);
        worst = fmax(worst, ratio), sum += ratio;
    }
    print_message("over the best: %.2f%% on average, %.2f%% at worst\n", 100 * (sum / CASES - 1), 100 * (worst - 1));
}

static void plans_keep_the_rules_and_flexible_rings_never_lose(void **state) {
    (void)state;
    for (int seed = 0; seed < 72; seed++) {
        example e;
        make_random(&e, 1000 + (uint64_t)seed, seed < 18 ? 2 : seed < 30 ? 30 : MOST_ITEMS, MOST_RANKS);
        const double flexible = planned_seconds(e.batch, RF_FLEXIBLE), one_ring = planned_seconds(e.batch, RF_ONE_RING);
        assert_true(flexible <= planned_seconds(e.batch, RF_PER_RANK));
        bool one_ring_runs = true;
        for (int i = 0; i < e.batch.item_count; i++)
            one_ring_runs &= e.items[i].blocks <= capacity(&e.batch, 0, e.batch.ring_size);
        assert_true(flexible <= one_ring || !one_ring_runs);
    }
}

static void the_same_batch_gives_the_same_plan(void **state) {
    (void)state;
    example e;
    make_random(&e, 7, 40, 12);
    rf_assignment a = checked_plan(&e.batch), b = checked_plan(&e.batch);
    assert_int_equal(a.task_count, b.task_count);
    assert_memory_equal(a.tasks, b.tasks, (size_t)a.task_count * sizeof *a.tasks);
    assert_memory_equal(a.items, b.items, (size_t)e.batch.item_count * sizeof *a.items);
    rf_assignment_free(&a);
    rf_assignment_free(&b);
}

static void short_items_are_packed_and_spread(void **state) {
    (void)state;
    example e;
    make_plain(&e, 128, 4);
    for (int i = 0; i < 128; i++) e.items[i] = prompt(200);
    rf_assignment plan = checked_plan(&e.batch);
    assert_int_equal(plan.task_count, 128 / 16);
    for (int t = 0; t < plan.task_count; t++) assert_int_equal(plan.tasks[t].ring_size, 1);
    rf_assignment_free(&plan);
}

static void rings_have_any_whole_size(void **state) {
    (void)state;
    example e;
    make_plain(&e, 2, 8);
    e.batch.model.link.bytes_per_second = 8e9; /* too slow for one ring */
    e.items[0] = prompt(128 << 10), e.items[1] = prompt(96 << 10);
    rf_assignment plan = checked_plan(&e.batch);
    assert_int_equal(plan.task_count, 2);
    for (int t = 0; t < 2; t++) assert_int_equal(plan.tasks[t].ring_size, plan.items[t] == 0 ? 5 : 3);
    rf_assignment_free(&plan);
}

static void an_item_too_large_is_left_alone_on_all_ranks(void **state) {
    (void)state;
    for (int ring_size = 1; ring_size <= 3; ring_size++)
        for (rf_grouping grouping = RF_FLEXIBLE; grouping <= RF_PER_RANK; grouping++) {
            example e;
            make_plain(&e, 3, ring_size);
            e.batch.grouping = grouping;
            for (int rank = 0; rank < ring_size; rank++) e.most_blocks[rank] = e.most_alone[rank] = 4;
            e.items[0] = e.items[2] = prompt(1), e.items[1] = prompt(12 * RF_BLOCK_ROWS + 1);
            rf_assignment plan = checked_plan(&e.batch);
            for (const rf_task *task = plan.tasks; task < plan.tasks + plan.task_count; task++)
                for (int i = task->first; i < task->first + task->count; i++)
                    if (plan.items[i] == 1) assert_true(task->count == 1 && task->ring_size == ring_size);
            rf_assignment_free(&plan);
        }
}

static void nothing_to_compute_is_planned_and_no_speed_is_not(void **state) {
    (void)state;
    example e;
    make_plain(&e, 0, 3);
    assert_true(planned_seconds(e.batch, RF_FLEXIBLE) == 0);
    e.batch.item_count = 2;
    e.items[0] = e.items[1] = (rf_batch_item){.requests = 1, .blocks = 5};
    assert_true(planned_seconds(e.batch, RF_FLEXIBLE) == 0);

    rf_assignment plan;
    e.capabilities[1].projection = 0;
    assert_int_equal(rf_assign_batch(&e.batch, &plan), RF_FAILED);
    rf_assignment_free(&plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_plans_are_within_5_percent_of_the_best),
        cmocka_unit_test(plans_keep_the_rules_and_flexible_rings_never_lose),
        cmocka_unit_test(the_same_batch_gives_the_same_plan),
        cmocka_unit_test(short_items_are_packed_and_spread),
        cmocka_unit_test(rings_have_any_whole_size),
        cmocka_unit_test(an_item_too_large_is_left_alone_on_all_ranks),
        cmocka_unit_test(nothing_to_compute_is_planned_and_no_speed_is_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
