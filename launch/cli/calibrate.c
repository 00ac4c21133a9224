#include <string.h>

#include "launch/cli/commands.h"
#include "launch/cli/console.h"
#include "launch/cli/job_flags.h"
#include "launch/cli/process.h"

static json_t *tuned_json(const rf_calibrate_result *result) {
    if (result->held_out == 0) return json_null();
    json_t *layers = json_array();
    for (const char *spec = result->tuned; *spec; spec += strcspn(spec, " "), spec += strspn(spec, " "))
        json_array_append_new(layers, json_stringn(spec, strcspn(spec, " ")));
    return json_pack("{si sf sf sf so}", "held_out", result->held_out, "perplexity_loss", result->perplexity_loss,
                     "retrieval_loss", result->retrieval_loss, "attention_work", result->attention_work, "layers",
                     layers);
}

static rf_status print_json(const rf_calibrate_result *result) {
    json_t *keep = json_array();
    for (int i = 0; i < result->level_count; i++) json_array_append_new(keep, json_integer(result->keep[i]));
    return rf_console_json(json_pack("{si so? ss si si so sf so}", "schema", 1, "path", json_string(result->path),
                                     "hash", result->hash, "samples", result->samples, "length", result->length, "keep",
                                     keep, "seconds", result->seconds, "tuned", tuned_json(result)));
}

static void print_tuned(const rf_calibrate_result *result) {
    printf("tuned        %.0f%% of dense attention's work\n", 100 * result->attention_work);
    printf("its loss     %.2f%% in perplexity and %.2f%% in retrieval, on %d held-out sample%s\n",
           100 * result->perplexity_loss, 100 * result->retrieval_loss, result->held_out,
           result->held_out > 1 ? "s" : "");
    int layer = 0;
    for (const char *spec = result->tuned; *spec; spec += strcspn(spec, " "), spec += strspn(spec, " "))
        printf("  layer %-3d  %.*s\n", layer++, (int)strcspn(spec, " "), spec);
}

static rf_status print_text(const rf_calibrate_result *result) {
    printf("samples      %d, of up to %s tokens, in %.1f s\n", result->samples, rf_grouped(result->length).text,
           result->seconds);
    printf("keep         ");
    for (int i = 0; i < result->level_count; i++) printf("%s%d", i > 0 ? ", " : "", result->keep[i]);
    putchar('\n');
    if (result->held_out > 0) print_tuned(result);
    printf("calibration  %s (%s)\n", result->path, result->hash);
    return RF_OK;
}

rf_status rf_calibrate_command(int argc, char **argv) {
    rf_job_flags flags;
    rf_job_flags_init(&flags);
    rf_calibrate_options job = {.samples = flags.inputs};
    bool resume = false; /* taken so that a script may add it, as it does to `run` */
    const rf_flag own[] = {
        {"--keep", "K,K...", rf_set_text, &job.keep, "levels, in tiles kept below the diagonal; by default a ladder"},
        {"--max-loss", "P%", rf_set_text, &job.max_loss,
         "also find the fastest mix inside this loss, for --attention tuned"},
        {"--out", "FILE", rf_set_text, &job.out, "by default in the cache, where run finds it"},
        {"--resume", NULL, rf_set_switch, &resume, "go on from an unfinished job; that is also the default"},
        rf_trace_flag(&job.trace_out),
        {0},
    };
    const rf_usage usage = {
        "calibrate",
        "Fits the sparse methods to dense prefills of the inputs. Give several, as long as your prompts.",
        {flags.model, flags.input, flags.request, own, flags.engine}};
    RF_TRY(rf_process_agree(usage.command, rf_parse_flags(&usage, argc, argv)));
    rf_complete_inputs(&flags, false);
    job.sample_count = flags.input_count;
    job.truncation = flags.truncation;

    rf_engine *engine = NULL;
    rf_calibrate_result result;
    RF_TRY(rf_open(MPI_COMM_WORLD, &flags.options, &engine));
    rf_status status = rf_calibrate(engine, &job, &result);
    if (status == RF_OK && rf_process_speaks()) status = flags.json ? print_json(&result) : print_text(&result);
    rf_close(engine);
    return status;
}
