#include "launch/plan/plan.h"

#include <stdio.h>

#include "launch/cli/commands.h"
#include "launch/cli/console.h"
#include "launch/cli/job_flags.h"
#include "launch/cli/plan_batch.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/hub.h"
#include "model/sparse/sparsity.h"

enum { MOST_TOKENS = 32 << 20 };
static const double STATED_LINK = 25, STEP_LATENCY = 20e-6; /* GB/s, seconds */

static const rf_device_kind *kind_at(const rf_plan *plan, int rank) {
    return &plan->cluster->kinds[plan->cluster->kind_of[rank]];
}

static const char *bound_by(const rf_plan *plan) { return rf_links_set_the_time(plan) ? "links" : "compute"; }

static rf_status print_json(const rf_plan *plan) {
    const char *refusal = plan->too_long[0] ? plan->too_long : plan->misfit[0] ? plan->misfit : NULL;
    json_t *ranks = json_array(), *rates = json_object();
    for (int rank = 0; rank < plan->job.ring_size; rank++) {
        const rf_device_kind *kind = kind_at(plan, rank);
        const rf_rank_time time = plan->times[rank];
        json_object_set_new(rates, kind->name,
                            json_pack("{sf sf sf}", "attention", kind->attention, "projection", kind->projection,
                                      "memory", kind->memory));
        json_array_append_new(ranks, json_pack("{si ss si sI sf sf}", "rank", rank, "device", kind->name, "tokens",
                                               plan->schedule.shapes[rank].own_rows, "peak_bytes",
                                               (json_int_t)rf_planned_bytes(plan, rank), "compute_seconds",
                                               time.compute, "wait_seconds", time.end - time.compute));
    }
    return rf_console_json(json_pack(
        "{si sb si si ss sf sf sb ss? s{sf sf} sf ss so sf so}", "schema", 1, "predicted", true, "tokens",
        plan->prompt.tokens, "ranks", plan->job.ring_size, "layout", rf_layout_names[plan->job.layout], "scored",
        plan->scored, "kept", plan->kept, "fits", !refusal, "refusal", refusal, "seconds", "prefill", plan->seconds,
        "on_free_links", plan->seconds_on_free_links, "tokens_per_second", plan->prompt.tokens / plan->seconds,
        "bound_by", bound_by(plan), "rates", rates, "link", plan->link.bytes_per_second / 1e9, "per_rank", ranks));
}

void rf_print_rates(const rf_plan *plan) {
    puts("These are predictions, not measurements.\n");
    bool shown[RF_MOST_KINDS] = {false};
    for (int rank = 0; rank < plan->job.ring_size; rank++) {
        const rf_device_kind *kind = kind_at(plan, rank);
        if (!shown[plan->cluster->kind_of[rank]])
            printf("%-12s attention %g TFLOP/s, projections %g TFLOP/s, %g GiB (%s)\n", kind->name, kind->attention,
                   kind->projection, kind->memory, kind->given ? "from --rates" : "assumed");
        shown[plan->cluster->kind_of[rank]] = true;
    }
    if (plan->job.ring_size > 1) printf("links        %g GB/s\n", plan->link.bytes_per_second / 1e9);
}

static rf_status print_text(const rf_plan *plan) {
    rf_print_rates(plan);
    printf("\n%4s  %-12s %11s %10s %10s %10s\n", "rank", "device", "tokens", "memory", "compute", "wait");
    for (int rank = 0; rank < plan->job.ring_size; rank++) {
        const rf_rank_time time = plan->times[rank];
        printf("%4d  %-12s %11s %10s %8.2f s %8.2f s\n", rank, kind_at(plan, rank)->name,
               rf_grouped(plan->schedule.shapes[rank].own_rows).text, rf_byte_size(rf_planned_bytes(plan, rank)).text,
               time.compute, time.end - time.compute);
    }
    printf("\nprefill      %.2f s for %s tokens, set by %s", plan->seconds, rf_grouped(plan->prompt.tokens).text,
           bound_by(plan));
    if (rf_links_set_the_time(plan)) printf("; compute alone would take %.2f s", plan->seconds_on_free_links);
    printf("\nmemory       %s\n", plan->misfit[0] ? plan->misfit : "it fits");
    if (plan->too_long[0]) puts("length       past the model's limit, so `run` refuses it");
    return RF_OK;
}

static rf_status check_request(const rf_plan *plan, int length, const rf_job_flags *flags) {
    if ((length > 0) + flags->input_count != 1 || length > MOST_TOKENS)
        return rf_refuse(
            "give either a prompt's --length, up to 32M tokens, or one input, such as --prompt-file or "
            "--batch.");
    if (plan->scored > 1) return rf_refuse("--scored is a share of the tiles, such as 0.25, and at most 1.");
    if (plan->kept > plan->scored)
        return rf_refuse("--kept is a share of the tiles, such as 0.25, and at most 1 or --scored.");
    return RF_OK;
}

static rf_status show_prompt_plan(rf_plan *plan, const char *folder, int length, rf_job_flags *flags) {
    const rf_reader reader = {.folder = folder, .callbacks = flags->options.callbacks};
    flags->input_count = 1;
    rf_complete_inputs(flags, false);
    RF_TRY(rf_plan_read_prompt(plan, reader, flags->inputs[0], length, &flags->truncation));
    if (plan->too_long[0]) {
        rf_set_error("warning: `run` would refuse this: %s", plan->too_long);
        rf_console_say(rf_last_error(), NULL);
    }
    RF_TRY(rf_plan_make(plan));
    return flags->json ? print_json(plan) : print_text(plan);
}

static rf_status set_link(const char *flag, const char *text, void *target) {
    return rf_read_link_speed(flag, text, target);
}

rf_status rf_plan_command(int argc, char **argv) {
    rf_job_flags flags;
    rf_job_flags_init(&flags);
    rf_config config;
    rf_cluster cluster;
    rf_plan plan = {.cluster = &cluster, .job.config = &config, .scored = 1};
    const char *ranks = NULL, *layout_name = NULL, *attention = NULL;
    int length = 0;
    rf_texts rates = {0};
    double link = STATED_LINK;
    const rf_flag own[] = {
        {"--length", "N", rf_set_count, &length, "the prompt's tokens (128K, 1M), in place of an input"},
        {"--cluster", "KIND:N,...", rf_set_text, &ranks, "the ranks, as in h100:4,a6000:4"},
        {"--rates", "SPEC", rf_add_text, &rates, "KIND:attention=TFLOPS,projection=TFLOPS,memory=GIB; may repeat"},
        {"--link", "SPEED", set_link, &link, "the ring's bandwidth, one way, as in 200Gb/s (25GB/s)"},
        {"--attention", "SPEC", rf_set_text, &attention, "count these methods' memory; the next three give their work"},
        {"--scored", "SHARE", rf_set_number, &plan.scored, "the share of tiles that a selector lists (1)"},
        {"--kept", "SHARE", rf_set_number, &plan.kept, "the share of all tiles that a gate then keeps"},
        {"--selection", "SHARE", rf_set_number, &plan.selection,
         "the selector's own work, as a share of dense attention"},
        {"--logprobs", NULL, rf_set_switch, &plan.job.outputs.logprobs, "score every token"},
        {"--layout", "NAME", rf_set_text, &layout_name, "dealt, zigzag or contiguous"},
        {0},
    };
    const rf_usage usage = {
        "plan", "Predicts a prefill from the model's config alone.", {flags.model, own, flags.input, flags.request}};
    RF_TRY(rf_parse_flags(&usage, argc, argv));

    if (plan.kept == 0) plan.kept = plan.scored;

    rf_path folder;
    int layout = 0;
    rf_sparsity sparsity;
    const bool needs_tokenizer = length == 0 || flags.asked.question || flags.asked.chat;
    RF_TRY(rf_check_downloaded(flags.options.model, needs_tokenizer ? RF_TOKENIZER_FILES : "config.json"));
    RF_TRY(rf_config_open(flags.options.model, flags.options.rope_scaling, &folder, &config));
    RF_TRY(rf_cluster_read(ranks, rates.at, rates.count, &cluster));
    RF_TRY(rf_parse_choice("--layout", layout_name, rf_layout_names, &layout));
    RF_TRY(rf_sparsity_parse(attention, &sparsity));
    RF_TRY(check_request(&plan, length, &flags));
    plan.job.outputs.methods = rf_sparsity_methods(&sparsity);
    plan.job.layout = (rf_layout_kind)layout;
    plan.job.ring_size = cluster.ranks;
    plan.job.dtype = cluster.cpu ? RF_F32 : RF_BF16;
    plan.link = (rf_link_rate){link * 1e9, STEP_LATENCY};

    const rf_status status = flags.inputs[0].batch_file ? rf_show_batch_plan(&plan, folder.text, &flags)
                                                        : show_prompt_plan(&plan, folder.text, length, &flags);
    rf_plan_free(&plan);
    return status;
}
