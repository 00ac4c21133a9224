/* Each rank runs the tasks that it takes part in, in the batch plan's order. Rings do not wait for each other: a ring's
 * first rank sends a task's replies to rank 0, which reads its messages between layers and tokens.
 *
 * A rank that has failed, or is to stop, still comes to each of its tasks, to call it off. So nobody waits for it. */
#include <string.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "runtime/input/request.h"
#include "runtime/run/job.h"

typedef struct {
    rf_run_job *job;
    bool halted;
    rf_status status; /* of this rank's first failure */
    char message[RF_MESSAGE_BYTES];

    double work, work_done, work_in_hand; /* this rank's, in predicted seconds */
    int tasks_heard;                      /* on rank 0 */
    rf_saving *saving;
} worker;

/* A failure that leaves the ranks in step waits for the end of the job. Any other ends it here. */
static void remember(worker *w, rf_status status) {
    rf_engine_conclude(w->job->engine, status);
    if (status == RF_OK || w->status != RF_OK) return;
    w->status = status;
    snprintf(w->message, sizeof w->message, "%s", rf_last_error());
}

/* The same, for one that the next task would meet too. */
static void record(worker *w, rf_status status) {
    remember(w, status);
    w->halted = w->halted || status != RF_OK;
}

static void require(worker *w, rf_status status) {
    if (status != RF_OK) w->job->engine->world.broken = true;
    record(w, status);
}

/* Other rings cannot be called back, so if any may be working for results that could not be kept, the job ends here. */
static void note_journal(worker *w, rf_status status) {
    if (w->job->engine->world.size > 1 && w->tasks_heard < w->job->batch_plan.task_count)
        require(w, status);
    else
        record(w, status);
}

/* A message holds a task's replies, unless it was called off, and then its number. */
static rf_status take_replies(worker *w, const char *message, size_t bytes) {
    rf_run_job *job = w->job;
    int number = 0;
    memcpy(&number, message + bytes - sizeof number, sizeof number);
    const rf_task *task = &job->batch_plan.tasks[number];
    for (int s = 0; s < task->count && bytes > sizeof number; s++) {
        const int request = job->batch_plan.sequences[task->first + s].request;
        rf_reply *reply = &rf_result_replies(job->result)[request];
        RF_TRY(rf_reply_get(&message, reply));
        if (rf_reply_check(reply, job->engine->device->dtype) != RF_OK) { /* it costs no other request its result */
            remember(w, job->batch
                            ? rf_fail("request %s: %s", rf_shown_id(job->prompts.at[request].id).text, rf_last_error())
                            : RF_FAILED);
            continue;
        }
        RF_TRY(rf_answers_spell(job, request));
        note_journal(w, rf_journal_add(job, request));
    }
    note_journal(w, rf_journal_sync(job));
    return RF_OK;
}

static void read_messages(worker *w, bool wait) {
    rf_run_job *job = w->job;
    while (job->engine->world.rank == 0 && w->tasks_heard < job->batch_plan.task_count) {
        char *message = NULL;
        size_t bytes = 0;
        require(w, rf_message_take(&job->messages, wait, &message, &bytes));
        if (!message) return;
        w->tasks_heard++;
        require(w, take_replies(w, message, bytes));
        free(message);
    }
}

static rf_status send_replies(rf_run_job *job, const rf_task *task, const rf_reply *replies) {
    const int number = (int)(task - job->batch_plan.tasks);
    char *text = NULL;
    size_t bytes = 0;
    if (replies) RF_TRY(rf_replies_put(replies, task->count, job->engine->model->config.vocabulary, &text, &bytes));
    char *message = realloc(text, bytes + sizeof number);
    if (!message) {
        free(text);
        return rf_fail("out of host memory for the results.");
    }
    memcpy(message + bytes, &number, sizeof number);
    return rf_message_send(&job->messages, message, bytes + sizeof number);
}

static rf_status save_layer(void *context, const rf_prefill *prefill, int layer) {
    (void)prefill;
    rf_saving_layer(((worker *)context)->saving, layer);
    return RF_OK;
}

static void between_layers(void *context, int layers_done) {
    worker *w = context;
    const double part = (double)layers_done / w->job->engine->model->config.layers;
    rf_report_progress(w->job->engine, "prefill", (w->work_done + part * w->work_in_hand) / w->work);
    read_messages(w, false);
}

/* Whether all ranks are willing. */
static bool goes_ahead(worker *w, const rf_group *group) {
    const volatile sig_atomic_t *stop = w->job->options->stop;
    w->halted = w->halted || (stop && *stop);
    require(w, rf_group_share(group, &w->halted, sizeof w->halted));
    return !w->halted;
}

/* Where this rank has got to in its trace. */
static double busy_seconds(const rf_run_job *job) { return job->totals.rank.seconds + job->totals.generate_seconds; }

/* For a task's other ranks to end their earlier ones. */
static void count_wait(worker *w, double seconds) {
    rf_run_job *job = w->job;
    const rf_stretch span = {RF_WAITING, busy_seconds(job), busy_seconds(job) + seconds};
    if (job->options->trace_out) record(w, rf_timeline_add(&job->timeline, span));
    job->totals.rank.seconds += seconds;
    job->totals.rank.wait_seconds += seconds;
}

static void prefill(worker *w, rf_pass *pass) {
    rf_run_job *job = w->job;
    const double offset = busy_seconds(job);
    const rf_timeline *own = &pass->prefill.ring.timeline;
    if (job->cache.file) pass->prefill.cache = &job->cache;
    rf_pass_forward(job->engine, pass, &(rf_observer){w->saving->count ? save_layer : NULL, between_layers, w, NULL});
    require(w, rf_totals_add(&job->totals, pass));
    for (const rf_stretch *span = own->spans; job->options->trace_out && span < own->spans + own->span_count; span++)
        record(w,
               rf_timeline_add(&job->timeline, (rf_stretch){span->activity, offset + span->start, offset + span->end}));
}

static void between_tokens(void *context) { read_messages(context, false); }

/* Whether, on all ranks, the files that are read in place are still as they were opened. */
static bool inputs_held(worker *w, const rf_group *group) {
    const rf_run_job *job = w->job;
    rf_status status = rf_engine_weights_unchanged(job->engine);
    if (status == RF_OK && job->cache.file) status = rf_safetensors_unchanged(job->cache.file);
    record(w, status);
    bool changed = status != RF_OK;
    require(w, rf_group_share(group, &changed, sizeof changed));
    w->halted = w->halted || changed;
    return !changed;
}

/* Returns, on the first rank, whether the replies are made and their caches saved. */
static bool serve(worker *w, const rf_task *task, rf_pass *pass, rf_reply *replies) {
    rf_run_job *job = w->job;
    const rf_run_options *options = job->options;
    const rf_group group = pass->group;
    record(w, rf_task_schedule(&job->batch_plan, task, &pass->pack, &pass->schedule));
    const rf_sparsity *sparsity = &rf_request_method(job, job->batch_plan.sequences[task->first].request)->sparsity;
    if (!w->halted) record(w, rf_pass_join(job->engine, task, sparsity, job->batch_plan.job.outputs, pass));
    if (!goes_ahead(w, &group)) return false;
    record(w, rf_saving_open(job, pass, w->saving));
    if (!goes_ahead(w, &group)) return false;

    prefill(w, pass);
    if (!inputs_held(w, &group)) return false;
    require(w, rf_replies_gather(pass, !job->batch || options->keep_logits || options->logits_out, replies));
    require(w, rf_answers_generate(job, pass, replies, between_tokens, w));
    if (!inputs_held(w, &group)) return false;
    bool saved = true;
    record(w, rf_saving_commit(w->saving, replies, &saved));
    return saved;
}

static void run_task(worker *w, const rf_task *task, int ring_rank) {
    rf_run_job *job = w->job;
    rf_pass pass = {
        .group = {&job->engine->world, job->engine->ring_order + task->first_ring_rank, task->ring_size, ring_rank}};
    rf_saving saving = {0};
    rf_reply replies[RF_MOST_PACKED] = {0};
    w->saving = &saving;
    w->work_in_hand = task->end - task->start;

    const double arrival = rf_now();
    const bool wanted = goes_ahead(w, &pass.group);
    if (job->batch) count_wait(w, rf_now() - arrival);
    const bool served = wanted && serve(w, task, &pass, replies);
    if (ring_rank == 0) require(w, send_replies(job, task, served ? replies : NULL));

    for (int s = 0; s < task->count; s++) rf_reply_free(&replies[s]);
    rf_saving_close(&saving);
    rf_pass_close(&pass);
    w->saving = NULL;
    w->work_done += w->work_in_hand;
    read_messages(w, false);
}

static bool takes_part(const rf_task *task, int ring_rank) {
    return ring_rank >= task->first_ring_rank && ring_rank < task->first_ring_rank + task->ring_size;
}

rf_status rf_run_tasks(rf_run_job *job) {
    rf_world *world = &job->engine->world;
    const rf_task *first = job->batch_plan.tasks, *end = first + job->batch_plan.task_count;
    const int ring_rank = rf_engine_ring_rank(job->engine);
    job->messages = (rf_message_queue){.world = world};
    RF_TRY(rf_barrier(world));

    worker w = {.job = job};
    for (const rf_task *task = first; task < end; task++)
        w.work += takes_part(task, ring_rank) ? task->end - task->start : 0;
    for (const rf_task *task = first; task < end; task++)
        if (takes_part(task, ring_rank)) run_task(&w, task, ring_rank - task->first_ring_rank);
    read_messages(&w, true);
    RF_TRY(rf_messages_flush(&job->messages));
    rf_report_progress(job->engine, "prefill", 1);
    rf_set_error("%s", w.message);
    return rf_agree(world, w.status);
}
