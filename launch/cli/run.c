#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "launch/cli/commands.h"
#include "launch/cli/console.h"
#include "launch/cli/job_flags.h"
#include "launch/cli/process.h"

static json_t *request_json(const rf_request_result *request) {
    char *line = rf_request_json(request);
    json_t *object = line ? json_loads(line, JSON_ALLOW_NUL, NULL) : NULL;
    free(line);
    json_object_set_new(object, "resumed", json_boolean(request->resumed));
    return object;
}

static json_t *rank_json(int number, const rf_rank_result *rank) {
    return json_pack("{si ss ss si sI sf sf sI sI}", "rank", number, "host", rank->host, "device", rank->device,
                     "threads", rank->threads, "tokens", (json_int_t)rank->tokens, "compute_seconds",
                     rank->compute_seconds, "wait_seconds", rank->wait_seconds, "bytes_sent",
                     (json_int_t)rank->bytes_sent, "peak_bytes", (json_int_t)rank->peak_bytes);
}

static rf_status print_json(const rf_result *r) {
    json_t *requests = json_array();
    json_t *ranks = json_array();
    json_t *speeds = json_array();
    for (int i = 0; i < r->request_count; i++) json_array_append_new(requests, request_json(&r->requests[i]));
    for (int i = 0; i < r->rank_count; i++) {
        json_array_append_new(ranks, rank_json(i, &r->ranks[i]));
        json_array_append_new(speeds, rf_json_number(r->ranks[i].speed));
    }
    json_t *object =
        json_pack("{si ss si ss sI ss ss ss ss so}", "schema", 1, "device", r->device, "ranks", r->rank_count,
                  "attention", r->attention, "tokens", (json_int_t)r->tokens, "dtype", r->dtype, "kernel", r->kernel,
                  "transport", r->transport, "layout", r->layout, "speeds", speeds);
    json_object_set_new(object, "calibration",
                        r->calibration
                            ? json_pack("{so? ss}", "path", json_string(r->calibration), "hash", r->calibration_hash)
                            : json_null());
    json_object_set_new(object, "seconds",
                        json_pack("{sf sf sf sf}", "load", r->load_seconds, "prefill", r->prefill_seconds, "select",
                                  r->select_seconds, "generate", r->generate_seconds));
    json_object_set_new(object, "cached_tokens", json_integer(r->cached_tokens));
    json_object_set_new(object, "cached_attention",
                        r->cached_attention ? json_string(r->cached_attention) : json_null());
    json_object_set_new(object, "tasks", json_integer(r->task_count));
    json_object_set_new(object, "tokens_per_second", rf_json_number((double)r->tokens / r->prefill_seconds));
    json_object_set_new(object, "tiles",
                        json_pack("{sI sI sI}", "causal", (json_int_t)r->tiles_causal, "scored",
                                  (json_int_t)r->tiles_scored, "kept", (json_int_t)r->tiles_kept));
    json_object_set_new(object, "requests", requests);
    json_object_set_new(object, "per_rank", ranks);
    return rf_console_json(object);
}

/* As JSON, so that a space or a line end can be seen. */
static void print_quoted(const char *text) {
    json_t *string = json_string(text);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    if (quoted) rf_console_name(quoted);
    free(quoted);
    json_decref(string);
}

/* A window alone goes by position. Any other method that drops tiles judges a block's queries together. */
static bool looks_ahead(const rf_result *r) {
    const bool window = strncmp(r->attention, "window:", strlen("window:")) == 0 && !strchr(r->attention, '+');
    return r->tiles_kept < r->tiles_causal && !window && strcmp(r->attention, "dense") != 0;
}

static const char LOOKING_AHEAD[] = " (a later token can change which tiles its block keeps)";

static void print_request(const rf_result *result, const rf_request_result *request) {
    printf("next token   %d%s", request->next_token, request->next_text ? " " : "");
    print_quoted(request->next_text);
    putchar('\n');
    if (!isnan(request->perplexity))
        printf("perplexity   %.4f%s\n", request->perplexity, looks_ahead(result) ? LOOKING_AHEAD : "");
    if (request->generated_count == 0) return;
    printf("generated    %d token%s in %.2f s", request->generated_count, request->generated_count > 1 ? "s" : "",
           result->generate_seconds);
    for (int i = 0; !request->next_text && i < request->generated_count; i++)
        printf("%s %d", i ? "" : ":", request->generated_ids[i]);
    putchar('\n');
}

static void print_requests(const rf_result *result) {
    printf("\n%9s %10s %10s  id: answer\n", "tokens", "next token", "perplexity");
    for (const rf_request_result *request = result->requests; request < result->requests + result->request_count;
         request++) {
        printf("%9s %10d ", rf_grouped(request->tokens).text, request->next_token);
        if (isnan(request->perplexity))
            printf("%10s  ", "-");
        else
            printf("%10.4f  ", request->perplexity);
        print_quoted(request->id);
        if (request->text[0]) fputs(": ", stdout);
        print_quoted(request->text[0] ? request->text : NULL);
        putchar('\n');
    }
    if (!isnan(result->requests[0].perplexity) && looks_ahead(result)) printf("perplexity%s\n", LOOKING_AHEAD);
}

static void print_ranks(const rf_result *result) {
    printf("\n%4s  %-16s %-24s %9s %10s %9s %10s %10s\n", "rank", "host", "device", "tokens", "compute", "wait", "sent",
           "peak");
    for (int i = 0; i < result->rank_count; i++) {
        const rf_rank_result *rank = &result->ranks[i];
        printf("%4d  %-16.16s %-24.24s %9s %8.2f s %7.2f s %10s %10s\n", i, rank->host, rank->device,
               rf_grouped(rank->tokens).text, rank->compute_seconds, rank->wait_seconds,
               rf_byte_size(rank->bytes_sent).text, rf_byte_size(rank->peak_bytes).text);
    }
}

static void print_work(const rf_result *r) {
    printf("attention    %s: of %s causal tiles, %.1f%% scored and %.1f%% kept\n", r->attention,
           rf_grouped((int64_t)r->tiles_causal).text, 100 * (double)r->tiles_scored / (double)r->tiles_causal,
           100 * (double)r->tiles_kept / (double)r->tiles_causal);
    if (r->calibration) {
        printf("calibration  ");
        rf_console_name(r->calibration);
        printf(" (%s)\n", r->calibration_hash);
    }
    printf("prefill      %.2f s, %s tokens/s, after %.2f s of loading\n", r->prefill_seconds,
           rf_grouped(llround((double)r->tokens / r->prefill_seconds)).text, r->load_seconds);
    if (r->select_seconds > 0) printf("selection    %.3f s of that\n", r->select_seconds);
    printf("ran on       %d %s rank%s, %s, %s kernel, %s\n", r->rank_count, r->device, r->rank_count > 1 ? "s" : "",
           r->dtype, r->kernel, r->transport);
}

static int64_t surviving_tokens(const rf_result *r) {
    int64_t tokens = 0;
    for (int i = 0; i < r->request_count; i++) tokens += r->requests[i].resumed ? 0 : r->requests[i].surviving_tokens;
    return tokens;
}

static rf_status print_text(const rf_result *r, bool batch) {
    int64_t cut = 0;
    for (int i = 0; i < r->request_count; i++) cut += r->requests[i].resumed ? 0 : r->requests[i].cut_tokens;
    if (!batch && r->requests[0].text[0]) puts("\n"); /* after the answer, which was streamed */
    printf("tokens       %s", rf_grouped(r->tokens).text);
    if (cut > 0) printf(", cut from %s", rf_grouped(r->tokens + cut).text);
    if (r->cached_tokens > 0) printf(", after %s cached", rf_grouped(r->cached_tokens).text);
    if (surviving_tokens(r) < r->tokens) printf("; %s reached the last layer", rf_grouped(surviving_tokens(r)).text);
    putchar('\n');
    if (r->cached_attention) {
        printf("cached with  ");
        rf_console_name(r->cached_attention);
        putchar('\n');
    }
    if (r->task_count > 0) print_work(r);
    if (batch)
        print_requests(r);
    else
        print_request(r, &r->requests[0]);
    print_ranks(r);
    return RF_OK;
}

/* On a host that may have none of the job's GPUs. */
static rf_status check_job(const rf_job_flags *flags, const rf_run_options *job) {
    const rf_options options = {.model = flags->options.model,
                                .rope_scaling = flags->options.rope_scaling,
                                .device = "cpu",
                                .threads = 1,
                                .layout = flags->options.layout,
                                .callbacks = flags->options.callbacks};
    rf_engine *engine = NULL;
    int requests = 0;
    int64_t tokens = 0;
    RF_TRY(rf_open(MPI_COMM_WORLD, &options, &engine));
    const rf_status status = rf_run_check(engine, job, &requests, &tokens);
    rf_close(engine);
    if (status != RF_OK || !rf_process_speaks()) return status;
    if (flags->json)
        return rf_console_json(
            json_pack("{si si sI}", "schema", 1, "requests", requests, "tokens", (json_int_t)tokens));
    printf("the job is in order: %s request%s, %s tokens\n", rf_grouped(requests).text, requests > 1 ? "s" : "",
           rf_grouped(tokens).text);
    return RF_OK;
}

static volatile sig_atomic_t stop;

static void ask_to_stop(int number) {
    (void)number;
    stop = 1;
}

rf_status rf_run_command(int argc, char **argv) {
    rf_job_flags flags;
    rf_job_flags_init(&flags);
    rf_run_options job = {.stop = &stop};
    bool dry_run = false;
    const rf_flag own[] = {
        {"--attention", "SPEC", rf_set_text, &job.attention,
         "dense (the default), tuned, or methods joined by +: window, fft, xattn; bsfa, blasst; flux"},
        {"--prune", "SPEC", rf_set_text, &job.prune, "cut: drop the blocks that the prompt's end ignores"},
        {"--calibration", "FILE", rf_set_text, &job.calibration, "by default the cache's best for this length"},
        {"--logprobs", NULL, rf_set_switch, &job.logprobs, "score every token, and report the perplexity"},
        {"--logits-out", "FILE", rf_set_text, &job.logits_out, "save the last logits, and any log-probabilities"},
        {"--kv-in", "FILE", rf_set_text, &job.kv_in, "go on from a saved KV cache"},
        {"--kv-out", "PATH", rf_set_text, &job.kv_out, "save the document's KV cache; for a batch, a folder of them"},
        {"--results-out", "FILE", rf_set_text, &job.results_out, "add a line of JSON as each request ends"},
        {"--resume", NULL, rf_set_switch, &job.resume, "do only the requests that --results-out lacks"},
        {"--grouping", "NAME", rf_set_text, &job.grouping, "a batch's rings: flexible, one-ring or per-rank"},
        {"--dry-run", NULL, rf_set_switch, &dry_run,
         "check the flags, inputs and outputs on this host's CPU, and stop"},
        rf_trace_flag(&job.trace_out),
        {0},
    };
    const rf_usage usage = {
        "run", "Prefills a prompt or a batch.", {flags.model, flags.input, flags.request, own, flags.engine}};
    rf_status status = rf_parse_flags(&usage, argc, argv);
    rf_complete_inputs(&flags, job.kv_in != NULL);
    if (job.results_out)
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ask_to_stop, .sa_flags = SA_RESTART}, NULL);
    RF_TRY(rf_process_agree(usage.command, status == RF_OK ? rf_require_one_input(&flags) : status));
    job.input = flags.inputs[0];
    job.truncation = flags.truncation;
    if (dry_run) return check_job(&flags, &job);
    if (!flags.json) flags.options.callbacks.text = rf_console_answer;
    if (!job.kv_out && !job.logits_out && !job.results_out && !job.trace_out)
        signal(SIGPIPE, SIG_DFL); /* none to save */

    rf_engine *engine = NULL;
    rf_result *result = NULL;
    RF_TRY(rf_open(MPI_COMM_WORLD, &flags.options, &engine));
    status = rf_run(engine, &job, &result);
    if (status == RF_OK && rf_process_speaks())
        status = flags.json ? print_json(result) : print_text(result, job.input.batch_file != NULL);
    rf_result_free(result);
    rf_close(engine);
    return status;
}
