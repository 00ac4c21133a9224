#include <string.h>

#include "base/safetensors.h"
#include "base/sizes.h"
#include "launch/outputs.h"
#include "launch/run/job.h"
#include "launch/trace.h"
#include "model/prune.h"

static rf_status agree_on_options(rf_world *world, const rf_run_options *o) {
    const char *const settings[][2] = {
        {"--logprobs", o->logprobs ? "on" : NULL},
        {"--resume", o->resume ? "on" : NULL},
        {"keep_logits", o->keep_logits ? "on" : NULL},
        {"--grouping", o->grouping},
        {"--logits-out", o->logits_out},
        {"--results-out", o->results_out},
        {"--kv-in", o->kv_in},
        {"--kv-out", o->kv_out},
    };
    for (size_t i = 0; i < RF_COUNT(settings); i++) RF_TRY(rf_agree_on(world, settings[i][0], settings[i][1]));
    if (o->batch && o->batch_count < 1) return rf_refuse("the batch has no request.");
    if (o->resume && !o->results_out) return rf_refuse("--resume needs --results-out, the file that it goes on from.");
    if (o->resume && o->logits_out)
        return rf_refuse("--logits-out would lack the requests that --resume passes over. Give only one of them.");
    return RF_OK;
}

static rf_status check_files(const rf_run_options *o) {
    const rf_named_file files[] = {{"--kv-out", o->kv_out},           {"--logits-out", o->logits_out},
                                   {"--results-out", o->results_out}, {"--trace-out", o->trace_out},
                                   {"--calibration", o->calibration}, {"--kv-in", o->kv_in}};
    /* A cache may replace the one that it continues. */
    RF_TRY(rf_check_apart(files, 4, 5, o->batch ? o->batch : &o->input, o->batch ? o->batch_count : 1));
    RF_TRY(rf_check_apart(files + 1, 3, 5, NULL, 0));
    return o->logits_out ? rf_check_writable(o->logits_out) : RF_OK;
}

static int longest_prompt(const rf_run_job *job) {
    int64_t longest = 0;
    for (int i = 0; i < job->prompts.count; i++) longest = rf_max(longest, job->prompts.at[i].count);
    return job->cache.tokens + (int)longest;
}

static rf_status read_inputs(rf_run_job *job) {
    rf_engine *engine = job->engine;
    const rf_run_options *o = job->options;
    for (int i = 0; o->batch && o->batch_count > 1 && i < o->batch_count; i++)
        if (o->batch[i].batch_file) return rf_refuse("a batch file must be the only input of a run.");
    RF_TRY(rf_cache_open(job));
    const rf_prelude prelude = {job->cache.tokens, job->cache.origin.chat, job->cache.ids, .saves = o->kv_out != NULL};
    RF_TRY(rf_engine_read_prompts(engine, o->batch ? o->batch : &o->input, o->batch ? o->batch_count : 1,
                                  &o->truncation, prelude, &job->prompts));
    RF_TRY(rf_pruned_method_open(engine, o->attention, o->prune, o->calibration, longest_prompt(job), &job->method));
    if (o->kv_in && rf_any_whole(rf_sparsity_methods(&job->method.sparsity)))
        return rf_refuse("%s reads the whole sequence, so it cannot go on from --kv-in. dense, bsfa and window can.",
                         rf_sparsity_describe(&job->method.sparsity).text);
    RF_TRY(rf_pruning_check(&job->method.sparsity, &engine->model->config, (rf_outputs){.logprobs = o->logprobs}));
    if (o->kv_out && job->method.sparsity.mix.of[RF_PRUNER].method)
        return rf_refuse(
            "--kv-out saves every token's keys, and --prune drops some on the way. Give only one of them.");
    return rf_answers_prepare(job);
}

static rf_status open_outputs(rf_run_job *job) {
    RF_TRY(rf_result_new(job->engine, job->prompts.count, &job->result));
    if (job->engine->world.rank != 0) return RF_OK;
    RF_TRY(rf_caches_check(job));
    return rf_journal_open(job);
}

/* Every rank comes to the same agenda, or the same refusal. */
static rf_status plan(rf_run_job *job, const bool *done, rf_sequence *missing) {
    int count = 0, grouping = RF_ONE_RING;
    for (int i = 0; i < job->prompts.count; i++) {
        const rf_prompt *prompt = &job->prompts.at[i];
        if (!done[i]) missing[count++] = (rf_sequence){prompt->ids, (int)prompt->count, prompt->generate, i};
    }
    if (job->options->grouping && !job->batch) return rf_refuse("--grouping needs --batch.");
    if (job->batch) RF_TRY(rf_parse_choice("--grouping", job->options->grouping, rf_grouping_names, &grouping));
    RF_TRY(RF_NEW(job->powers, job->engine->seats));
    const rf_outputs outputs = {.logprobs = job->options->logprobs,
                                .methods = rf_sparsity_methods(&job->method.sparsity)};
    job->agenda = rf_engine_agenda(job->engine, outputs, job->powers);
    job->agenda.cached = job->cache.tokens;
    job->agenda.grouping = (rf_grouping)grouping;
    RF_TRY(rf_agenda_make(&job->agenda, missing, count));
    for (const rf_task *task = job->agenda.tasks; task < job->agenda.tasks + job->agenda.task_count; task++) {
        rf_pass pass = {0};
        const rf_status status = rf_task_schedule(&job->agenda, task, &pass.pack, &pass.schedule);
        rf_pass_close(&pass);
        const char *id = job->prompts.at[job->agenda.sequences[task->first].request].id;
        if (status != RF_OK) return job->batch ? rf_refuse("request %s: %s", id, rf_last_error()) : status;
    }
    return RF_OK;
}

/* Sets done[], by request, on every rank. Returns how many are. */
static rf_status share_done(rf_run_job *job, bool *done, int *count) {
    *count = 0;
    for (int i = 0; i < job->prompts.count; i++) done[i] = job->result->requests[i].id != NULL;
    RF_TRY(rf_broadcast(&job->engine->world, 0, done, (size_t)job->prompts.count * sizeof *done));
    for (int i = 0; i < job->prompts.count; i++) *count += done[i];
    return RF_OK;
}

static rf_status do_what_is_missing(rf_run_job *job, bool *done, rf_sequence *missing) {
    int count = 0;
    RF_TRY(share_done(job, done, &count));
    if (count > 0)
        rf_engine_note(job->engine, "%s holds %d of the %d requests.", job->options->results_out, count,
                       job->prompts.count);
    RF_TRY(rf_agree(&job->engine->world, plan(job, done, missing)));
    if (job->agenda.task_count > 0) RF_TRY(rf_engine_load(job->engine));
    RF_TRY(rf_run_tasks(job));
    RF_TRY(share_done(job, done, &count));
    if (count == job->prompts.count) return RF_OK;
    rf_set_error("stopped with %d of %d requests done. Add --resume to do the rest.", count, job->prompts.count);
    return RF_STOPPED;
}

static rf_status work(rf_run_job *job) {
    bool *done = NULL;
    rf_sequence *missing = NULL;
    rf_status status = rf_agree(&job->engine->world, RF_NEW(done, job->prompts.count));
    if (status == RF_OK) status = rf_agree(&job->engine->world, RF_NEW(missing, job->prompts.count));
    if (status == RF_OK && done && missing) status = do_what_is_missing(job, done, missing);
    free(done);
    free(missing);
    return status;
}

static rf_status write_logits(const char *path, const rf_result *result, const char *attention) {
    rf_stored_tensor *tensors = NULL;
    rf_label *names = NULL;
    RF_TRY(RF_NEW(tensors, 2 * result->request_count));
    rf_status status = RF_NEW(names, 2 * result->request_count);
    int count = 0;
    for (int i = 0; i < result->request_count && names; i++) {
        const rf_request_result *request = &result->requests[i];
        snprintf(names[count].text, sizeof names[count].text, "logits.%d", i);
        tensors[count] = (rf_stored_tensor){names[count].text, RF_F32, 1, {result->vocabulary}, request->logits};
        count++;
        if (!request->logprobs) continue;
        snprintf(names[count].text, sizeof names[count].text, "logprobs.%d", i);
        tensors[count] = (rf_stored_tensor){names[count].text, RF_F32, 1, {request->tokens - 1}, request->logprobs};
        count++;
    }
    const char *const metadata[] = {"format", "ringfill-logits", "version", "1", "attention", attention, NULL};
    if (status == RF_OK) status = rf_safetensors_write(path, tensors, count, metadata);
    free(tensors);
    free(names);
    return status;
}

static rf_status run(rf_run_job *job, rf_trace *trace) {
    rf_engine *engine = job->engine;
    rf_world *world = &engine->world;
    const rf_run_options *o = job->options;
    RF_TRY(agree_on_options(world, o));
    RF_TRY(rf_trace_open(engine, o->trace_out, trace));
    RF_TRY(rf_agree(world, world->rank == 0 ? check_files(o) : RF_OK));
    RF_TRY(read_inputs(job));
    RF_TRY(rf_agree(world, open_outputs(job)));
    RF_TRY(work(job));

    job->result->cached_tokens = job->cache.tokens;
    job->result->task_count = job->agenda.task_count;
    const rf_sparsity_name attention = rf_sparsity_describe(&job->method.sparsity);
    RF_TRY(rf_agree(
        world, world->rank == 0 && o->logits_out ? write_logits(o->logits_out, job->result, attention.text) : RF_OK));
    for (int i = 0; i < job->prompts.count && job->batch && !o->keep_logits; i++) { /* before all ranks get a copy */
        free((void *)job->result->requests[i].logits);
        rf_result_replies(job->result)[i].logits = NULL;
    }
    RF_TRY(rf_result_finish(engine, 0, job->account, &job->method, longest_prompt(job), job->result));
    RF_TRY(rf_trace_add(engine, trace, &job->timeline, "prefill"));
    return rf_trace_write(engine, trace);
}

rf_status rf_run(rf_engine *engine, const rf_run_options *options, rf_result **result) {
    rf_run_job job = {.engine = engine, .options = options, .batch = options->batch || options->input.batch_file};
    rf_trace trace = {0};
    const rf_status status = rf_engine_conclude(engine, run(&job, &trace));
    if (job.journal) fclose(job.journal);
    rf_trace_close(&trace);
    rf_timeline_free(&job.timeline);
    rf_agenda_free(&job.agenda);
    free(job.powers);
    rf_method_close(engine, &job.method);
    rf_prompts_free(&job.prompts);
    rf_kv_close(&job.cache);
    if (status != RF_OK) rf_result_free(job.result);
    *result = status == RF_OK ? job.result : NULL;
    return status;
}
