#include "model/batch_plan.h"

#include <string.h>

#include "base/sizes.h"
#include "model/sparse/method.h"

/* A sequence takes one of a task's RF_MOST_PACKED places, and another for every so many tokens that it generates. */
enum { TOKENS_IN_A_PLACE = 64 };

static int places_of(const rf_sequence *sequence) {
    return 1 + (int)rf_max(sequence->generate - 1, 0) / TOKENS_IN_A_PLACE;
}

typedef struct {
    rf_batch batch;
    rf_batch_item *items;
    int *starts; /* [items + 1], among the sorted sequences */
    int *most_blocks, *most_alone;
    int64_t all_blocks; /* that the ranks can hold together */
    rf_assignment plan;
} planning;

static rf_sharing sharing_of(const rf_batch_plan *batch_plan) {
    return (rf_sharing){batch_plan->cached, batch_plan->job.outputs.logprobs};
}

/* What each rank can hold in the task that needs most beside its blocks. */
static void measure_ranks(const rf_batch_plan *batch_plan, const rf_sequence *sequences, int count, planning *p) {
    const rf_job *job = &batch_plan->job;
    rf_pack worst = {.cached = batch_plan->cached};
    int64_t blocks = 0, generated = 0, most_generated = (int64_t)RF_MOST_PACKED * TOKENS_IN_A_PLACE;
    for (const rf_sequence *s = sequences; s < sequences + count; s++) {
        blocks += rf_ceil_div(batch_plan->cached + s->tokens, RF_BLOCK_ROWS);
        worst.longest = (int)rf_max(worst.longest, batch_plan->cached + s->tokens);
        generated += rf_max(s->generate - 1, 0);
        most_generated = rf_max(most_generated, s->generate - 1);
    }
    worst.blocks = (int)rf_min(blocks, 1 << 20);
    worst.sequence_count = (int)rf_min(count, RF_MOST_PACKED);
    worst.generated = (int)rf_min(generated, most_generated);

    const rf_workspace_shape alone = rf_shape_of(&worst, job->dtype, 1, job->outputs);
    const rf_workspace_shape together = rf_shape_of(&worst, job->dtype, job->ring_size, job->outputs);
    for (int ring_rank = 0; ring_rank < job->ring_size; ring_rank++) {
        p->most_alone[ring_rank] = rf_most_blocks(job->config, alone, batch_plan->capabilities[ring_rank].capacity);
        p->most_blocks[ring_rank] = rf_most_blocks(job->config, together, batch_plan->capabilities[ring_rank].capacity);
        p->all_blocks += p->most_blocks[ring_rank];
    }
}

/* A sequence joins the item of the one before if they share a block. An item is cut where it outgrows the ranks, or
 * where computing the shared blocks again costs under a sixteenth more, since its results all come at its end. Under a
 * method that reads whole sequences, each takes all of a task's places. */
static void form_items(const rf_batch_plan *batch_plan, const rf_sequence *sequences, int count, planning *p) {
    const bool alone = rf_any_whole(batch_plan->job.outputs.methods);
    rf_batch_item *item = NULL;
    for (int s = 0; s < count; s++) {
        const int end = batch_plan->cached + sequences[s].tokens, blocks = (int)rf_ceil_div(end, RF_BLOCK_ROWS);
        int shared = item ? rf_shared_blocks(&sequences[s - 1], &sequences[s], sharing_of(batch_plan)) : 0;
        const int places = alone ? RF_MOST_PACKED : places_of(&sequences[s]);
        const bool joins = shared > 0 && item->requests + places <= RF_MOST_PACKED &&
                           item->blocks + blocks - shared <= p->all_blocks &&
                           item->blocks <= rf_max(17 * (int64_t)shared, 128);
        if (!joins) {
            p->starts[p->batch.item_count] = s;
            item = &p->items[p->batch.item_count++];
            shared = 0;
        }
        const int64_t first = rf_max((int64_t)shared * RF_BLOCK_ROWS, batch_plan->cached);
        item->requests += places;
        item->blocks += blocks - shared;
        item->tokens += (double)(end - first);
        item->pairs += (double)rf_visible_pairs(first, end - first, p->batch.model.cost.work.window);
    }
    p->starts[p->batch.item_count] = count;
}

static void list_tasks(rf_batch_plan *batch_plan, const rf_sequence *sequences, planning *p) {
    int listed = 0;
    for (rf_task *task = p->plan.tasks; task < p->plan.tasks + p->plan.task_count; task++) {
        const int first = listed;
        for (const int *item = p->plan.items + task->first; item < p->plan.items + task->first + task->count; item++)
            for (int s = p->starts[*item]; s < p->starts[*item + 1]; s++)
                batch_plan->sequences[listed++] = sequences[s];
        task->first = first;
        task->count = listed - first;
    }
    batch_plan->task_count = p->plan.task_count;
    batch_plan->tasks = p->plan.tasks;
    batch_plan->seconds = p->plan.seconds;
    p->plan.tasks = NULL;
}

static rf_status make(rf_batch_plan *batch_plan, rf_sequence *sequences, int count, planning *p) {
    const rf_job *job = &batch_plan->job;
    RF_TRY(RF_NEW(batch_plan->sequences, count));
    RF_TRY(RF_NEW(p->items, count));
    RF_TRY(RF_NEW(p->starts, count + 1));
    RF_TRY(RF_NEW(p->most_blocks, job->ring_size));
    RF_TRY(RF_NEW(p->most_alone, job->ring_size));
    p->batch = (rf_batch){.items = p->items,
                          .ring_size = job->ring_size,
                          .model.capabilities = batch_plan->capabilities,
                          .model.most_blocks = p->most_blocks,
                          .model.most_alone = p->most_alone,
                          .model.cost = rf_cost_of(job, batch_plan->attention_work),
                          .model.link = batch_plan->link,
                          .most_requests = RF_MOST_PACKED,
                          .blocks_per_rank = job->dtype == RF_F32 ? 16 : 128,
                          .grouping = batch_plan->grouping};
    qsort(sequences, (size_t)count, sizeof *sequences, rf_compare_sequences);
    measure_ranks(batch_plan, sequences, count, p);
    form_items(batch_plan, sequences, count, p);
    RF_TRY(rf_assign_batch(&p->batch, &p->plan));
    list_tasks(batch_plan, sequences, p);
    return RF_OK;
}

rf_status rf_batch_plan_make(rf_batch_plan *batch_plan, rf_sequence *sequences, int count) {
    if (count == 0) return RF_OK;
    planning p = {0};
    const rf_status status = make(batch_plan, sequences, count, &p);
    rf_assignment_free(&p.plan);
    free(p.items);
    free(p.starts);
    free(p.most_blocks);
    free(p.most_alone);
    return status;
}

void rf_batch_plan_free(rf_batch_plan *batch_plan) {
    free(batch_plan->tasks);
    free(batch_plan->sequences);
}

rf_status rf_task_schedule(const rf_batch_plan *batch_plan, const rf_task *task, rf_pack *pack, rf_schedule *schedule) {
    const rf_capability *capabilities = batch_plan->capabilities + task->first_ring_rank;
    rf_job job = batch_plan->job;
    job.pack = pack;
    job.ring_size = task->ring_size;
    RF_TRY(rf_pack_make(batch_plan->sequences + task->first, task->count, sharing_of(batch_plan), pack));
    RF_TRY(rf_schedule_make(&job, capabilities, schedule));
    return rf_schedule_check(&job, capabilities, schedule);
}
