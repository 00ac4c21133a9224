#include "launch/cli/plan_batch.h"

#include <stdio.h>

#include "base/sizes.h"
#include "launch/cli/console.h"
#include "runtime/input/prompt.h"

enum { GROUPINGS = RF_PER_RANK + 1 };

typedef struct {
    rf_prompts prompts;
    rf_sequence *sequences;
    rf_batch_plan batch_plans[GROUPINGS];
} planned_batch;

static int64_t tokens_of(const rf_batch_plan *batch_plan, const rf_task *task) {
    const rf_sequence *first = batch_plan->sequences + task->first;
    const rf_sharing sharing = {.scored = batch_plan->job.outputs.logprobs};
    int64_t tokens = first->tokens;
    for (const rf_sequence *s = first + 1; s < first + task->count; s++)
        tokens += s->tokens - rf_shared_blocks(s - 1, s, sharing) * RF_BLOCK_ROWS;
    return tokens;
}

static rf_status print_json(const rf_plan *plan, const planned_batch *b) {
    const rf_batch_plan *chosen = &b->batch_plans[RF_FLEXIBLE];
    json_t *tasks = json_array(), *others = json_object();
    for (const rf_task *task = chosen->tasks; task < chosen->tasks + chosen->task_count; task++) {
        json_t *ids = json_array();
        for (int s = task->first; s < task->first + task->count; s++)
            json_array_append_new(ids, json_string(b->prompts.at[chosen->sequences[s].request].id));
        json_array_append_new(tasks, json_pack("{si si sI sf sf so}", "first_rank", task->first_ring_rank, "ranks",
                                               task->ring_size, "tokens", (json_int_t)tokens_of(chosen, task), "start",
                                               task->start, "end", task->end, "requests", ids));
    }
    for (int i = 0; i < GROUPINGS; i++)
        json_object_set_new(others, rf_grouping_names[i], rf_json_number(b->batch_plans[i].seconds));
    return rf_console_json(json_pack("{si sb si sb ss? s{so} so so}", "schema", 1, "predicted", true, "ranks",
                                     plan->job.ring_size, "fits", !plan->misfit[0], "refusal",
                                     plan->misfit[0] ? plan->misfit : NULL, "seconds", "prefill",
                                     rf_json_number(chosen->seconds), "groupings", others, "tasks", tasks));
}

static rf_status print_text(const rf_plan *plan, const planned_batch *b) {
    const rf_batch_plan *chosen = &b->batch_plans[RF_FLEXIBLE];
    rf_print_rates(plan);
    printf("\n%11s %9s %11s %10s %10s  first request\n", "ranks", "requests", "tokens", "start", "end");
    for (const rf_task *task = chosen->tasks; task < chosen->tasks + chosen->task_count; task++) {
        rf_label ranks;
        snprintf(ranks.text, sizeof ranks.text, task->ring_size > 1 ? "%d-%d" : "%d", task->first_ring_rank,
                 task->first_ring_rank + task->ring_size - 1);
        printf("%11s %9d %11s %8.2f s %8.2f s  %s\n", ranks.text, task->count, rf_grouped(tokens_of(chosen, task)).text,
               task->start, task->end, b->prompts.at[chosen->sequences[task->first].request].id);
    }
    putchar('\n');
    for (int i = 0; i < GROUPINGS; i++) printf("%-12s %.2f s\n", rf_grouping_names[i], b->batch_plans[i].seconds);
    printf("memory       %s\n", plan->misfit[0] ? plan->misfit : "it fits");
    return RF_OK;
}

static rf_status show(rf_plan *plan, rf_reader *reader, const rf_job_flags *flags, planned_batch *b) {
    RF_TRY(rf_read_prompts(reader, flags->inputs, 1, &flags->truncation, (rf_cached_prefix){0}, &b->prompts));
    RF_TRY(RF_NEW(b->sequences, b->prompts.count));
    for (int i = 0; i < b->prompts.count; i++)
        b->sequences[i] =
            (rf_sequence){b->prompts.at[i].ids, (int)b->prompts.at[i].count, b->prompts.at[i].generate, i};
    for (int i = GROUPINGS - 1; i >= RF_FLEXIBLE; i--) /* the last sets `misfit` */
        RF_TRY(rf_plan_batch(plan, (rf_grouping)i, b->sequences, b->prompts.count, &b->batch_plans[i]));
    return flags->json ? print_json(plan, b) : print_text(plan, b);
}

rf_status rf_show_batch_plan(rf_plan *plan, const char *folder, rf_job_flags *flags) {
    rf_reader reader = {.folder = folder, .config = plan->job.config, .callbacks = flags->options.callbacks};
    planned_batch b = {0};
    rf_complete_inputs(flags, false);
    const rf_status status = show(plan, &reader, flags, &b);
    for (int i = 0; i < GROUPINGS; i++) rf_batch_plan_free(&b.batch_plans[i]);
    free(b.sequences);
    rf_prompts_free(&b.prompts);
    rf_reader_close(&reader);
    return status;
}
