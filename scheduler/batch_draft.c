#include "scheduler/batch_draft.h"

#include <math.h>
#include <string.h>

bool rf_batch_allows(const rf_batch_planner *p, const rf_batch_piece *piece, const rf_batch_ring *ring) {
    if (p->grouping == RF_ONE_RING || piece->fewest == 0) return ring->ring_size == p->batch->ring_size;
    return piece->load.blocks <= ring->capacity && (p->grouping == RF_FLEXIBLE || ring->ring_size == piece->fewest);
}

rf_batch_choice rf_batch_choose(const rf_batch_planner *p, const rf_batch_piece *piece, const rf_batch_ring *ring) {
    return (rf_batch_choice){.piece = piece, .ring = *ring, .seconds = rf_batch_seconds(p->batch, &piece->load, ring)};
}

void rf_batch_rewind(rf_batch_planner *p) {
    p->task_count = 0;
    for (int rank = 0; rank < p->batch->ring_size; rank++) p->free_at[rank] = 0, p->last_task[rank] = -1;
}

static bool packs(const rf_batch *batch, const rf_batch_load *a, const rf_batch_load *b, const rf_batch_ring *ring) {
    const int64_t blocks = a->blocks + b->blocks;
    return a->requests + b->requests <= batch->most_requests && blocks <= ring->capacity &&
           blocks <= (int64_t)batch->blocks_per_rank * ring->ring_size;
}

bool rf_batch_play(rf_batch_planner *p, rf_batch_choice *choice, double deadline) {
    const rf_batch_ring *ring = &choice->ring;
    const int first = ring->first, last = p->last_task[first];
    bool open = last >= 0 && p->tasks[last].ring_size == ring->ring_size;
    double start = 0;
    for (int rank = first; rank < first + ring->ring_size; rank++) {
        start = rf_greater(start, p->free_at[rank]);
        open &= p->last_task[rank] == last;
    }

    rf_task task = {.first_ring_rank = first,
                    .ring_size = ring->ring_size,
                    .count = 1,
                    .start = start,
                    .end = start + choice->seconds};
    rf_batch_load load = choice->piece->load;
    choice->task = p->task_count;
    if (open && packs(p->batch, &p->loads[first], &load, ring)) {
        const rf_batch_load both = rf_batch_load_join(&p->loads[first], &load);
        const double end = p->tasks[last].start + rf_batch_seconds(p->batch, &both, ring);
        if (ring->ring_size == 1 || end <= task.end * (1 + 1e-9)) {
            task = p->tasks[last], task.count++, task.end = end;
            load = both, choice->task = last;
        }
    }
    if (task.end > deadline) return false;

    p->task_count += choice->task == p->task_count;
    p->tasks[choice->task] = task;
    p->loads[first] = load;
    for (int rank = first; rank < first + ring->ring_size; rank++)
        p->free_at[rank] = task.end, p->last_task[rank] = choice->task;
    return true;
}

double rf_batch_played(const rf_batch_planner *p) {
    double seconds = 0;
    for (int rank = 0; rank < p->batch->ring_size; rank++) seconds = rf_greater(seconds, p->free_at[rank]);
    return seconds;
}

void rf_batch_replay(rf_batch_planner *p, rf_batch_draft *draft) {
    rf_batch_rewind(p);
    for (int i = 0; i < p->batch->item_count; i++) rf_batch_play(p, &draft->choices[i], INFINITY);
    draft->seconds = rf_batch_played(p);
}

void rf_batch_copy(const rf_batch_planner *p, rf_batch_draft *to, const rf_batch_draft *from) {
    memcpy(to->choices, from->choices, (size_t)p->batch->item_count * sizeof *to->choices);
    to->seconds = from->seconds;
}
