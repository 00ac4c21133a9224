/* Improves a draft of few pieces, where each choice counts, by seeded random changes. A change that makes it slower
 * passes while the loss is under a threshold, which falls to zero. The work is bounded by a count, not by the clock. */
#include <math.h>

#include "base/random.h"
#include "base/sizes.h"
#include "scheduler/batch_draft.h"

enum {
    MOST_PIECES = 160,
    MOST_PLAYS = 150000, /* of a choice, in all */
    STEPS = 150,         /* in a round, for each piece and rank */
    MOST_ROUNDS = 12,
    FIXED_WIDTH_ROUNDS = 2, /* with far fewer drafts to choose from */
};

/* The first threshold, as a share of the time, is 1 to 8 times this over pieces * (pieces + ranks). */
static const double HEAT = 3;

typedef struct {
    rf_batch_planner *p;
    rf_batch_choice *choices;
    int count;
    uint64_t draws;
} walk;

static int below(walk *w, int bound) { return (int)((rf_random_bits(1, w->draws++) >> 32) * (uint64_t)bound >> 32); }

static bool move_to(walk *w, rf_batch_choice *choice, int first, int end) {
    if (first < 0 || first >= end || end > w->p->batch->ring_size) return false;
    const rf_batch_ring ring = rf_batch_ring_at(w->p->batch, first, end - first);
    if (!rf_batch_allows(w->p, choice->piece, &ring)) return false;
    *choice = rf_batch_choose(w->p, choice->piece, &ring);
    return true;
}

static void reorder(walk *w, int from, int to) {
    const rf_batch_choice moved = w->choices[from];
    for (; from < to; from++) w->choices[from] = w->choices[from + 1];
    for (; from > to; from--) w->choices[from] = w->choices[from - 1];
    w->choices[to] = moved;
}

/* Every ring that begins or ends at `border` does so at `moved`. */
static bool move_border(walk *w, int border, int moved) {
    bool any = false;
    for (rf_batch_choice *c = w->choices; c < w->choices + w->count; c++) {
        const int first = c->ring.first, end = first + c->ring.ring_size;
        if (first == border) any |= move_to(w, c, moved, end);
        if (end == border) any |= move_to(w, c, first, moved);
    }
    return any;
}

/* Each of two rings takes all the other's pieces. */
static bool trade_rings(walk *w, int first, int end, int other_first, int other_end) {
    bool any = false;
    for (rf_batch_choice *c = w->choices; c < w->choices + w->count; c++) {
        if (c->ring.first == first && c->ring.ring_size == end - first)
            any |= move_to(w, c, other_first, other_end);
        else if (c->ring.first == other_first && c->ring.ring_size == other_end - other_first)
            any |= move_to(w, c, first, end);
    }
    return any;
}

/* False if nothing changed. */
static bool change(walk *w) {
    const int ring_size = w->p->batch->ring_size, i = below(w, w->count), j = below(w, w->count);
    rf_batch_choice *a = &w->choices[i], *b = &w->choices[j];
    const int first = a->ring.first, end = first + a->ring.ring_size, nudge = 2 * below(w, 2) - 1;
    const int b_first = b->ring.first, b_end = b_first + b->ring.ring_size;
    const int any_ranks =
        w->p->grouping == RF_FLEXIBLE && below(w, 3) > 0 ? 1 + below(w, ring_size) : a->ring.ring_size;
    const int any_first = below(w, ring_size - any_ranks + 1), any_end = any_first + any_ranks;
    switch (below(w, 8)) {
    case 0: reorder(w, i, j); return i != j;
    case 1: return below(w, 2) ? move_to(w, a, first + nudge, end) : move_to(w, a, first, end + nudge);
    case 2: return move_to(w, a, any_first, any_end);
    case 3: return move_to(w, a, any_first, any_end) && (reorder(w, i, j), true);
    case 4: return i != j && move_to(w, a, b_first, b_end) && (reorder(w, i, j), true);
    case 5: return i != j && move_to(w, a, b_first, b_end) && (move_to(w, b, first, end), true);
    case 6: return below(w, 2) ? move_border(w, first, first + nudge) : move_border(w, end, end + nudge);
    default: return trade_rings(w, first, end, any_first, any_end);
    }
}

/* Most changes leave the last rank's end alone. The other ranks' ends tell which of those make room. */
static double score(rf_batch_planner *p, rf_batch_draft *draft) {
    rf_batch_replay(p, draft);
    double squares = 0;
    for (int rank = 0; rank < p->batch->ring_size; rank++)
        squares += p->speeds[rank] * p->free_at[rank] * p->free_at[rank];
    return draft->seconds + sqrt(squares);
}

void rf_batch_anneal(rf_batch_planner *p, rf_batch_draft *best) {
    const int count = p->batch->item_count, ring_size = p->batch->ring_size;
    if (count > MOST_PIECES || ring_size == 1) return;
    int64_t plays = ring_size / 4; /* in a step. Passing over a rank costs far less than a choice. */
    for (int i = 0; i < count; i++) plays += 1 + best->choices[i].ring.ring_size / 16;
    const int64_t steps = rf_min((int64_t)STEPS * (count + ring_size), MOST_PLAYS / plays);
    const int64_t rounds =
        rf_min(p->grouping == RF_FLEXIBLE ? MOST_ROUNDS : FIXED_WIDTH_ROUNDS, MOST_PLAYS / plays / steps);

    rf_batch_choice choices[MOST_PIECES];
    rf_batch_draft current = {.choices = choices};
    walk w = {.p = p, .choices = p->trial.choices, .count = count};
    double best_score = score(p, best);
    for (int round = 0; round < rounds; round++) {
        const double trial = best->seconds * (1 << round % 4) * HEAT / (count * (double)(count + ring_size));
        double current_score = best_score;
        rf_batch_copy(p, &current, best);
        rf_batch_copy(p, &p->trial, best);
        for (int64_t step = 0; step < steps; step++) {
            if (!change(&w)) continue;
            const double now = score(p, &p->trial), threshold = trial * (double)(steps - step) / (double)steps;
            if (p->trial.seconds < best->seconds || (p->trial.seconds == best->seconds && now < best_score))
                rf_batch_copy(p, best, &p->trial), best_score = now;
            if (now <= current_score - threshold * log((1 + below(&w, 1024)) / 1024.0))
                rf_batch_copy(p, &current, &p->trial), current_score = now;
            else
                rf_batch_copy(p, &p->trial, &current);
        }
    }
}
