/* From the requests that are left to the tasks that run them. */
#include <string.h>

#include "base/sizes.h"
#include "runtime/input/request.h"
#include "runtime/run/job.h"

/* Puts a part's tasks after those of the whole. */
static rf_status append_tasks(rf_agenda *whole, const rf_agenda *part, int first, int count) {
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

/* A task has one method, so the requests of each are planned apart. */
static rf_status make_agenda(rf_run_job *job, const bool *done, rf_sequence *missing) {
    rf_outputs outputs = {.logprobs = job->options->logprobs};
    for (int i = 0; i < job->methods.count; i++) outputs.methods |= rf_sparsity_methods(&job->methods.at[i].sparsity);
    RF_TRY(RF_NEW(job->powers, job->engine->seats));
    rf_agenda empty = rf_engine_agenda(job->engine, outputs, job->powers);
    empty.cached = job->cache.tokens;
    empty.grouping = job->grouping;
    job->agenda = empty;
    RF_TRY(RF_NEW(job->agenda.sequences, job->prompts.count));

    for (int place = 0, planned = 0; place < job->methods.count; place++) {
        int count = 0;
        for (int i = 0; i < job->prompts.count; i++) {
            const rf_prompt *prompt = &job->prompts.at[i];
            if (!done[i] && job->methods.of_prompt[i] == place)
                missing[count++] = (rf_sequence){prompt->ids, (int)prompt->count, prompt->generate, i};
        }
        if (count == 0) continue;
        rf_agenda part = empty;
        rf_status status = rf_agenda_make(&part, missing, count);
        if (status == RF_OK) status = append_tasks(&job->agenda, &part, planned, count);
        rf_agenda_free(&part);
        RF_TRY(status);
        planned += count;
    }
    return RF_OK;
}

rf_status rf_run_plan(rf_run_job *job, const bool *done, rf_sequence *missing) {
    RF_TRY(make_agenda(job, done, missing));
    for (const rf_task *task = job->agenda.tasks; task < job->agenda.tasks + job->agenda.task_count; task++) {
        rf_pass pass = {0};
        const rf_status status = rf_task_schedule(&job->agenda, task, &pass.pack, &pass.schedule);
        rf_pass_close(&pass);
        const char *id = job->prompts.at[job->agenda.sequences[task->first].request].id;
        if (status != RF_OK)
            return job->batch ? rf_refuse("request %s: %s", rf_shown_id(id).text, rf_last_error()) : status;
    }
    return RF_OK;
}
