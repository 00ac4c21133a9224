/* From the requests that are left to the tasks that run them. */
#include <string.h>

#include "base/sizes.h"
#include "runtime/run/job.h"

/* Puts a part's tasks after those of the whole. */
static rf_status append_tasks(rf_batch_plan *whole, const rf_batch_plan *part, int first, int count) {
    rf_task *longer = reallocarray(whole->tasks, (size_t)whole->task_count + (size_t)part->task_count, sizeof *longer);
    if (!longer) return rf_fail("out of host memory for the batch's plan.");
    whole->tasks = longer;
    memcpy(whole->sequences + first, part->sequences, (size_t)count * sizeof *part->sequences);
    for (int i = 0; i < part->task_count; i++) {
        longer[whole->task_count] = part->tasks[i];
        longer[whole->task_count++].first += first;
    }
    return RF_OK;
}

/* A task has one method, so the requests of each are planned apart. missing: [requests], scratch. */
static rf_status make_batch_plan(rf_run_job *job, rf_sequence *missing) {
    rf_outputs outputs = {.logprobs = job->options->logprobs};
    for (int i = 0; i < job->methods.count; i++) outputs.methods |= rf_sparsity_methods(&job->methods.at[i].sparsity);
    RF_TRY(RF_NEW(job->capabilities, job->engine->ring->size));
    rf_batch_plan empty = rf_empty_batch_plan(job->engine, job->engine->ring, outputs, job->capabilities);
    empty.cached = job->cache.tokens;
    empty.grouping = job->grouping;
    job->batch_plan = empty;
    RF_TRY(RF_NEW(job->batch_plan.sequences, job->prompts.count));

    for (int place = 0, planned = 0; place < job->methods.count; place++) {
        int count = 0;
        for (int i = 0; i < job->prompts.count; i++) {
            const rf_prompt *prompt = &job->prompts.at[i];
            if (!job->done[i] && job->methods.of_prompt[i] == place)
                missing[count++] = (rf_sequence){prompt->ids, (int)prompt->count, prompt->generate, i};
        }
        if (count == 0) continue;
        rf_batch_plan part = empty;
        rf_status status = rf_batch_plan_make(&part, missing, count);
        if (status == RF_OK) status = append_tasks(&job->batch_plan, &part, planned, count);
        rf_batch_plan_free(&part);
        RF_TRY(status);
        planned += count;
    }
    return RF_OK;
}

rf_status rf_run_plan(rf_run_job *job) {
    const rf_batch_plan *plan = &job->batch_plan;
    rf_sequence *missing = NULL;
    RF_TRY(RF_NEW(missing, job->prompts.count));
    const rf_status planned = make_batch_plan(job, missing);
    free(missing);
    RF_TRY(planned);

    for (const rf_task *task = plan->tasks; task < plan->tasks + plan->task_count; task++) {
        const rf_status status = rf_task_fits(plan, task);
        if (status == RF_OK) continue;
        const char *id = job->prompts.at[plan->sequences[task->first].request].id;
        return job->batch ? rf_refuse("request %s: %s", rf_shown_id(id).text, rf_last_error()) : status;
    }
    return RF_OK;
}
