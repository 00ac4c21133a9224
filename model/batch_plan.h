/* A batch made ready for the ranks: its sequences sorted into tasks, each a pack for a ring of neighbouring ranks. */
#ifndef RF_MODEL_BATCH_PLAN_H
#define RF_MODEL_BATCH_PLAN_H

#include "model/schedule.h"
#include "scheduler/batch.h"

enum { RF_MOST_PACKED = 256 }; /* sequences in a task */

typedef struct {
    /* Set by the caller. */
    rf_job job; /* on all ranks, and without a pack */
    int cached;
    const rf_capability *capabilities; /* [job.ring_size], in operations per second */
    rf_link_rate link;
    double attention_work; /* as a share of dense attention's */
    rf_grouping grouping;

    int task_count;
    rf_task *tasks;         /* each with its own `first` and `count` of the sequences */
    rf_sequence *sequences; /* task by task */
    double seconds;         /* predicted */
} rf_batch_plan;

/* It reorders `sequences`, of which there may be none. Free the batch plan after a failure too. */
rf_status rf_batch_plan_make(rf_batch_plan *batch_plan, rf_sequence *sequences, int count);
void rf_batch_plan_free(rf_batch_plan *batch_plan);

/* A task's pack and its schedule. Refuses one that does not fit. Free both after a failure too. */
rf_status rf_task_schedule(const rf_batch_plan *batch_plan, const rf_task *task, rf_pack *pack, rf_schedule *schedule);

#endif
