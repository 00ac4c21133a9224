/* What the batch planner's searches work on. A draft is a list of choices, each of a ring for an item. Playing it
 * gives the tasks: an item joins the last task of its ring where that is allowed and no slower, or starts the next. */
#ifndef RF_SCHEDULER_BATCH_DRAFT_H
#define RF_SCHEDULER_BATCH_DRAFT_H

#include <stdbool.h>

#include "scheduler/batch_time.h"

typedef struct {
    rf_batch_load load;
    int item;
    int fewest;   /* ranks that can hold it, or 0 if none can */
    double ideal; /* seconds at all ranks' summed speed */
} rf_batch_piece;

typedef struct {
    const rf_batch_piece *piece;
    rf_batch_ring ring;
    double seconds; /* as a task of its own */
    int task;       /* set by playing */
} rf_batch_choice;

typedef struct {
    rf_batch_choice *choices; /* [item_count] */
    double seconds;
} rf_batch_draft;

typedef struct {
    const rf_batch *batch;
    rf_grouping grouping;
    rf_batch_piece *pieces; /* [item_count], longest first */
    int *largest;           /* [ring_size + 1]: by width, the first rank of the ring that holds most */
    double *speeds;         /* [ring_size]: shares of the whole, on this batch's mix of work */
    double ideal;           /* seconds for the batch, if it divided perfectly */
    rf_batch_draft trial;   /* a search's scratch */

    /* What has been played. */
    int task_count;
    rf_task *tasks;       /* [item_count], without `first` */
    double *free_at;      /* [ring_size] */
    int *last_task;       /* [ring_size], or -1 */
    rf_batch_load *loads; /* [ring_size]: of the last task that began with this rank */
} rf_batch_planner;

/* Whether memory and the grouping let a piece run on a ring. */
bool rf_batch_allows(const rf_batch_planner *p, const rf_batch_piece *piece, const rf_batch_ring *ring);
rf_batch_choice rf_batch_choose(const rf_batch_planner *p, const rf_batch_piece *piece, const rf_batch_ring *ring);

void rf_batch_rewind(rf_batch_planner *p);
/* Plays one more choice, unless it would end after the deadline. */
bool rf_batch_play(rf_batch_planner *p, rf_batch_choice *choice, double deadline);
/* When the last rank is free. */
double rf_batch_played(const rf_batch_planner *p);
/* Plays a whole draft from the start, and sets its time. */
void rf_batch_replay(rf_batch_planner *p, rf_batch_draft *draft);
void rf_batch_copy(const rf_batch_planner *p, rf_batch_draft *to, const rf_batch_draft *from);

/* The searches, in batch_fit.c and batch_anneal.c. Each replaces `best` only with a draft that is no slower. */
void rf_batch_fit(rf_batch_planner *p, rf_batch_draft *best);
void rf_batch_anneal(rf_batch_planner *p, rf_batch_draft *best);

#endif
