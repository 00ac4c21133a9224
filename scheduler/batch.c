#include "scheduler/batch.h"

#include <math.h>

#include "base/sizes.h"
#include "scheduler/batch_draft.h"

const char *const rf_grouping_names[] = {"flexible", "one-ring", "per-rank", NULL};

static int longest_first(const void *left, const void *right) {
    const rf_batch_piece *a = left, *b = right;
    return a->ideal != b->ideal ? (a->ideal < b->ideal) - (a->ideal > b->ideal) : a->item - b->item;
}

/* Finds the ring of each width that holds most, and by that the fewest ranks for each piece. */
static rf_status survey_memory(rf_batch_planner *p) {
    const rf_batch *batch = p->batch;
    int64_t *most = NULL;
    RF_TRY(RF_NEW(most, batch->ring_size + 1));
    for (int first = 0; first < batch->ring_size; first++)
        for (rf_batch_ring ring = rf_batch_ring_at(batch, first, 0); first + ring.ring_size < batch->ring_size;) {
            rf_batch_ring_widen(batch, &ring);
            if (ring.capacity > most[ring.ring_size])
                most[ring.ring_size] = ring.capacity, p->largest[ring.ring_size] = first;
        }
    for (rf_batch_piece *piece = p->pieces; piece < p->pieces + batch->item_count; piece++)
        for (int ring_size = 1; ring_size <= batch->ring_size && piece->fewest == 0; ring_size++)
            if (piece->load.blocks <= most[ring_size]) piece->fewest = ring_size;
    free(most);
    return RF_OK;
}

static void survey_work(rf_batch_planner *p) {
    const rf_batch *batch = p->batch;
    const rf_batch_ring all = rf_batch_ring_at(batch, 0, batch->ring_size);
    rf_batch_load total = {0};
    for (int item = 0; item < batch->item_count; item++) {
        const rf_batch_load load = rf_batch_load_of(batch, item);
        p->pieces[item] =
            (rf_batch_piece){.load = load, .item = item, .ideal = rf_batch_ideal_seconds(batch, &load, &all)};
        p->ideal += p->pieces[item].ideal;
        total = rf_batch_load_join(&total, &load);
    }
    qsort(p->pieces, (size_t)batch->item_count, sizeof *p->pieces, longest_first);
    for (int rank = 0; rank < batch->ring_size; rank++) {
        const rf_batch_ring one = rf_batch_ring_at(batch, rank, 1);
        p->speeds[rank] =
            p->ideal > 0 ? p->ideal / rf_batch_ideal_seconds(batch, &total, &one) : 1.0 / batch->ring_size;
    }
}

static rf_status planner_open(rf_batch_planner *p) {
    const int items = p->batch->item_count, ring_size = p->batch->ring_size;
    RF_TRY(RF_NEW(p->pieces, items));
    RF_TRY(RF_NEW(p->trial.choices, items));
    RF_TRY(RF_NEW(p->largest, ring_size + 1));
    RF_TRY(RF_NEW(p->speeds, ring_size));
    RF_TRY(RF_NEW(p->free_at, ring_size));
    RF_TRY(RF_NEW(p->last_task, ring_size));
    RF_TRY(RF_NEW(p->loads, ring_size));
    survey_work(p);
    return survey_memory(p);
}

static void planner_close(rf_batch_planner *p) {
    free(p->pieces);
    free(p->trial.choices);
    free(p->largest);
    free(p->speeds);
    free(p->free_at);
    free(p->last_task);
    free(p->loads);
}

static void search(rf_batch_planner *p, rf_grouping grouping, rf_batch_draft *draft) {
    p->grouping = grouping;
    rf_batch_fit(p, draft);
    rf_batch_anneal(p, draft);
}

static bool is_allowed(const rf_batch_planner *p, const rf_batch_draft *draft) {
    for (int i = 0; i < p->batch->item_count; i++)
        if (!rf_batch_allows(p, draft->choices[i].piece, &draft->choices[i].ring)) return false;
    return true;
}

/* Flexible rings start from the better of the other two groupings, so they never lose to either. */
static void search_flexible(rf_batch_planner *p, rf_batch_draft *best, rf_batch_draft *one_ring) {
    search(p, RF_PER_RANK, best);
    search(p, RF_ONE_RING, one_ring);
    p->grouping = RF_FLEXIBLE;
    /* A rank by itself may hold what the whole ring, with its panels, cannot. */
    if (one_ring->seconds < best->seconds && is_allowed(p, one_ring)) rf_batch_copy(p, best, one_ring);
    search(p, RF_FLEXIBLE, best);
}

static int ascending(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static void publish(rf_batch_planner *p, rf_batch_draft *draft, rf_assignment *plan) {
    rf_batch_replay(p, draft);
    plan->task_count = p->task_count;
    plan->seconds = draft->seconds;
    for (int t = 0, end = 0; t < plan->task_count; t++) plan->tasks[t].first = end += plan->tasks[t].count;
    for (int i = 0; i < p->batch->item_count; i++)
        plan->items[--plan->tasks[draft->choices[i].task].first] = draft->choices[i].piece->item;
    for (const rf_task *task = plan->tasks; task < plan->tasks + plan->task_count; task++)
        qsort(plan->items + task->first, (size_t)task->count, sizeof *plan->items, ascending);
}

static rf_status make_plan(rf_batch_planner *p, rf_batch_draft *best, rf_batch_draft *spare, rf_assignment *plan) {
    const rf_batch *batch = p->batch;
    RF_TRY(planner_open(p));
    RF_TRY(RF_NEW(best->choices, batch->item_count));
    RF_TRY(RF_NEW(spare->choices, batch->item_count));
    if (batch->grouping == RF_FLEXIBLE)
        search_flexible(p, best, spare);
    else
        search(p, batch->grouping, best);
    publish(p, best, plan);
    return RF_OK;
}

rf_status rf_assign_batch(const rf_batch *batch, rf_assignment *plan) {
    *plan = (rf_assignment){0};
    bool moves = batch->ring_size == 1 || (batch->ring_size > 1 && batch->link.bytes_per_second > 0);
    for (int rank = 0; rank < batch->ring_size; rank++)
        moves &= batch->capabilities[rank].attention > 0 && batch->capabilities[rank].projection > 0;
    if (!moves) return rf_fail("a batch's plan needs ranks and links whose rates are above 0");
    RF_TRY(RF_NEW(plan->tasks, batch->item_count));
    RF_TRY(RF_NEW(plan->items, batch->item_count));
    if (batch->item_count == 0) return RF_OK;
    rf_batch_planner p = {.batch = batch, .tasks = plan->tasks};
    rf_batch_draft best = {.seconds = INFINITY}, spare = best;
    const rf_status status = make_plan(&p, &best, &spare, plan);
    planner_close(&p);
    free(best.choices);
    free(spare.choices);
    return status;
}

void rf_assignment_free(rf_assignment *plan) {
    free(plan->tasks);
    free(plan->items);
    *plan = (rf_assignment){0};
}
