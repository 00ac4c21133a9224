/* Drafts from nothing. Given a deadline, the pieces go longest first, each to the narrowest ring that meets it; a
 * bisection finds the earliest deadline that all meet. */
#include <math.h>

#include "base/sizes.h"
#include "scheduler/batch_draft.h"

static const double PRECISION = 1.003; /* of the bisection */
static const double NEAR_IDEAL = 1.02; /* a draft this close ends the search */

/* Rings are tried only from ranks that differ from the one before, which keeps the free ranks in long runs. */
static bool begins_run(const rf_batch_planner *p, int rank) {
    const rf_batch *batch = p->batch;
    return rank == 0 || p->free_at[rank] != p->free_at[rank - 1] || p->speeds[rank] != p->speeds[rank - 1] ||
           batch->most_blocks[rank] != batch->most_blocks[rank - 1] ||
           batch->most_alone[rank] != batch->most_alone[rank - 1];
}

/* Plays the piece on the ring that meets the deadline and uses up least of the cluster, counting the time for which
 * its ranks wait for each other. */
static bool place(rf_batch_planner *p, const rf_batch_piece *piece, int narrowest, int widest, double deadline,
                  rf_batch_choice *best) {
    const rf_batch *batch = p->batch;
    double least = INFINITY;
    for (int first = 0; first + narrowest <= batch->ring_size; first++) {
        if (!begins_run(p, first) && first != p->largest[narrowest]) continue;
        rf_batch_ring ring = rf_batch_ring_at(batch, first, 0);
        double start = 0, speed = 0, done = 0;
        for (int rank = first; rank < batch->ring_size && ring.ring_size < widest; rank++) {
            start = rf_greater(start, p->free_at[rank]);
            speed += p->speeds[rank];
            done += p->speeds[rank] * p->free_at[rank];
            const double waiting = start * speed - done;
            if (start > deadline || waiting >= least) break;
            rf_batch_ring_widen(batch, &ring);
            if (ring.ring_size < narrowest || !rf_batch_allows(p, piece, &ring)) continue;
            const double seconds = rf_batch_seconds(batch, &piece->load, &ring), used = waiting + seconds * speed;
            if (used >= least * (1 - 1e-9)) break;
            if (start + seconds <= deadline) {
                least = used, *best = (rf_batch_choice){.piece = piece, .ring = ring, .seconds = seconds};
                break;
            }
            if (ring.ring_size >= piece->load.computed) break; /* more ranks would have no block */
        }
    }
    return least < INFINITY && rf_batch_play(p, best, INFINITY);
}

/* Fills p->trial, with no ring of fewer than `width` ranks, or fails. */
static bool meet(rf_batch_planner *p, int width, double deadline) {
    const int ring_size = p->batch->ring_size;
    rf_batch_rewind(p);
    for (int i = 0; i < p->batch->item_count; i++) {
        const rf_batch_piece *piece = &p->pieces[i];
        const int narrowest = piece->fewest > 0 ? (int)rf_max(piece->fewest, width) : ring_size;
        rf_batch_choice *choice = &p->trial.choices[i];
        /* A ring takes pieces until it is full, so most need no search. */
        if (i > 0 && choice[-1].ring.ring_size == narrowest && rf_batch_allows(p, piece, &choice[-1].ring)) {
            *choice = rf_batch_choose(p, piece, &choice[-1].ring);
            if (rf_batch_play(p, choice, deadline)) continue;
        }
        if (place(p, piece, narrowest, narrowest, deadline, choice)) continue;
        if (p->grouping != RF_FLEXIBLE || !place(p, piece, narrowest, ring_size, deadline, choice)) return false;
    }
    p->trial.seconds = rf_batch_played(p);
    return true;
}

static void keep_if_no_slower(const rf_batch_planner *p, rf_batch_draft *best) {
    if (p->trial.seconds <= best->seconds) rf_batch_copy(p, best, &p->trial);
}

static void bisect(rf_batch_planner *p, int width, rf_batch_draft *best) {
    /* Unequal ranks can beat the ideal a little, if each gets the work that suits it. */
    for (double early = 0.8 * p->ideal, late = best->seconds; early > 0 && late > early * PRECISION;) {
        const double deadline = sqrt(early * late);
        if (meet(p, width, deadline)) {
            keep_if_no_slower(p, best);
            late = rf_lesser(deadline, p->trial.seconds);
        } else {
            early = deadline;
        }
    }
}

/* Filling ranks up to the deadline can leave others idle. This deals the pieces that have one rank again, each to the
 * rank that would finish it soonest. */
static void level(rf_batch_planner *p, rf_batch_draft *best) {
    const rf_batch *batch = p->batch;
    rf_batch_choice *next = p->trial.choices;
    rf_batch_rewind(p);
    for (const rf_batch_choice *old = best->choices; old < best->choices + batch->item_count; old++)
        if (old->ring.ring_size > 1) *next = *old, rf_batch_play(p, next++, INFINITY);
    for (const rf_batch_choice *old = best->choices; old < best->choices + batch->item_count; old++) {
        if (old->ring.ring_size > 1) continue;
        int soonest = old->ring.first;
        double end = INFINITY;
        for (int rank = 0; rank < batch->ring_size; rank++) {
            const double here = p->free_at[rank] + old->piece->ideal / p->speeds[rank];
            if (here < end && old->piece->load.blocks <= batch->most_alone[rank]) soonest = rank, end = here;
        }
        const rf_batch_ring ring = rf_batch_ring_at(batch, soonest, 1);
        *next = rf_batch_choose(p, old->piece, &ring);
        rf_batch_play(p, next++, INFINITY);
    }
    p->trial.seconds = rf_batch_played(p);
    keep_if_no_slower(p, best);
}

void rf_batch_fit(rf_batch_planner *p, rf_batch_draft *best) {
    const int ring_size = p->batch->ring_size;
    if (meet(p, p->grouping == RF_ONE_RING ? ring_size : 1, INFINITY)) keep_if_no_slower(p, best);
    if (p->grouping == RF_ONE_RING) return;
    bisect(p, 1, best);
    level(p, best);
    if (p->grouping == RF_PER_RANK) return;
    /* Pieces of like length leave gaps that nothing fills. On wider rings they are shorter, and so are the gaps. */
    for (int width = 2; width < ring_size && best->seconds > NEAR_IDEAL * p->ideal; width += (width + 1) / 2) {
        if (!meet(p, width, best->seconds / PRECISION)) continue;
        keep_if_no_slower(p, best);
        bisect(p, width, best);
    }
}
