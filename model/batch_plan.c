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
} draft;

static rf_sharing sharing_of(const rf_batch_plan *batch_plan) {
    return (rf_sharing){batch_plan->cached, batch_plan->job.outputs.logprobs};
}

/* What each rank can hold in the task that needs most beside its blocks. */
static void measure_ranks(const rf_batch_plan *batch_plan, const rf_sequence *sequences, int count, draft *d) {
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
        d->most_alone[ring_rank] = rf_most_blocks(job->config, alone, batch_plan->capabilities[ring_rank].capacity);
        d->all_blocks += d->most_blocks[ring_rank] =
            rf_most_blocks(job->config, together, batch_plan->capabilities[ring_rank].capacity);
    }
}

/* A sequence joins the item of the one before if they share a block. An item is cut where it outgrows the ranks, or
 * where computing the shared blocks again costs under a sixteenth more, since its results all come at its end. Under a
 * method that reads whole sequences, each takes all of a task's places. */
static void form_items(const rf_batch_plan *batch_plan, const rf_sequence *sequences, int count, draft *d) {
    const bool alone = rf_any_whole(batch_plan->job.outputs.methods);
    rf_batch_item *item = NULL;
    for (int s = 0; s < count; s++) {
        const int end = batch_plan->cached + sequences[s].tokens, blocks = (int)rf_ceil_div(end, RF_BLOCK_ROWS);
        int shared = item ? rf_shared_blocks(&sequences[s - 1], &sequences[s], sharing_of(batch_plan)) : 0;
        const int places = alone ? RF_MOST_PACKED : places_of(&sequences[s]);
        if (shared == 0 || item->requests + places > RF_MOST_PACKED || item->blocks + blocks - shared > d->all_blocks ||
            item->blocks > rf_max(17 * (int64_t)shared, 128)) {
            d->starts[d->batch.item_count] = s;
            item = &d->items[d->batch.item_count++];
            shared = 0;
        }
        const int64_t first = rf_max((int64_t)shared * RF_BLOCK_ROWS, batch_plan->cached);
        item->requests += places;
        item->blocks += blocks - shared;
        item->tokens += (double)(end - first);
        item->pairs += (double)rf_visible_pairs(first, end - first, d->batch.model.cost.work.window);
    }
    d->starts[d->batch.item_count] = count;
}

static void list_tasks(rf_batch_plan *batch_plan, const rf_sequence *sequences, draft *d) {
    int listed = 0;
    for (rf_task *task = d->plan.tasks; task < d->plan.tasks + d->plan.task_count; task++) {
        const int first = listed;
        for (const int *item = d->plan.items + task->first; item < d->plan.items + task->first + task->count; item++)
            for (int s = d->starts[*item]; s < d->starts[*item + 1]; s++)
                batch_plan->sequences[listed++] = sequences[s];
        task->first = first;
        task->count = listed - first;
    }
    batch_plan->task_count = d->plan.task_count;
    batch_plan->tasks = d->plan.tasks;
    batch_plan->seconds = d->plan.seconds;
    d->plan.tasks = NULL;
}

static rf_status make(rf_batch_plan *batch_plan, rf_sequence *sequences, int count, draft *d) {
    const rf_job *job = &batch_plan->job;
    RF_TRY(RF_NEW(batch_plan->sequences, count));
    RF_TRY(RF_NEW(d->items, count));
    RF_TRY(RF_NEW(d->starts, count + 1));
    RF_TRY(RF_NEW(d->most_blocks, job->ring_size));
    RF_TRY(RF_NEW(d->most_alone, job->ring_size));
    d->batch = (rf_batch){.items = d->items,
                          .ring_size = job->ring_size,
                          .model.capabilities = batch_plan->capabilities,
                          .model.most_blocks = d->most_blocks,
                          .model.most_alone = d->most_alone,
                          .model.cost = rf_cost_of(job, batch_plan->attention_work),
                          .model.link = batch_plan->link,
                          .most_requests = RF_MOST_PACKED,
                          .blocks_per_rank = job->dtype == RF_F32 ? 16 : 128,
                          .grouping = batch_plan->grouping};
    qsort(sequences, (size_t)count, sizeof *sequences, rf_compare_sequences);
    measure_ranks(batch_plan, sequences, count, d);
    form_items(batch_plan, sequences, count, d);
    RF_TRY(rf_assign_batch(&d->batch, &d->plan));
    list_tasks(batch_plan, sequences, d);
    return RF_OK;
}

rf_status rf_batch_plan_make(rf_batch_plan *batch_plan, rf_sequence *sequences, int count) {
    if (count == 0) return RF_OK;
    draft d = {0};
    const rf_status status = make(batch_plan, sequences, count, &d);
    rf_assignment_free(&d.plan);
    free(d.items);
    free(d.starts);
    free(d.most_blocks);
    free(d.most_alone);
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
