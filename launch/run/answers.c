#include <string.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "launch/run/job.h"
#include "model/tokenizer/lists.h"

static const char REPLACEMENT[] = "\xef\xbf\xbd"; /* U+FFFD */

static rf_status prepare(rf_run_job *job) {
    bool generates = false;
    for (int i = 0; i < job->prompts.count; i++) generates = generates || job->prompts.at[i].generate > 0;
    return generates ? rf_generation_read(job->engine->model->folder.text, &job->generation) : RF_OK;
}

rf_status rf_answers_prepare(rf_run_job *job) {
    rf_world *world = &job->engine->world;
    RF_TRY(rf_agree(world, world->rank == 0 ? prepare(job) : RF_OK));
    return rf_broadcast(world, 0, &job->generation, sizeof job->generation);
}

/* A zero byte would end the text in C, so it reads as U+FFFD. */
static rf_status decode(const rf_tokenizer *tokenizer, const int32_t *ids, int count, char **text) {
    char *raw = NULL;
    size_t bytes = 0;
    RF_TRY(rf_tokenizer_decode(tokenizer, ids, count, &raw, &bytes));
    rf_chars whole = {0};
    rf_status status =
        rf_chars_append_replaced(&whole, (rf_view){raw, bytes}, (rf_view){"", 1}, rf_view_of(REPLACEMENT));
    if (status == RF_OK) status = RF_PUSH(&whole, '\0');
    free(raw);
    if (status != RF_OK) free(whole.at);
    *text = status == RF_OK ? whole.at : NULL;
    return status;
}

/* The text of part of a request's answer, without end tokens and special ones. */
static rf_status spell(const rf_run_job *job, int request, const int32_t *ids, int count, char **text) {
    const rf_tokenizer *tokenizer = job->engine->reader.tokenizer;
    if (!tokenizer) return RF_NEW(*text, 1);
    int32_t *words = NULL;
    int kept = 0;
    RF_TRY(RF_NEW(words, count));
    for (const int32_t *id = ids; id < ids + count; id++) {
        const bool ends = rf_ends_answer(&job->generation, job->prompts.at[request].turn_end, *id);
        if (!ends && !rf_tokenizer_is_special(tokenizer, *id)) words[kept++] = *id;
    }
    const rf_status status = decode(tokenizer, words, kept, text);
    free(words);
    return status;
}

/* Shows what the answer has gained. A token may end inside a character, which reads as U+FFFD until its other bytes
 * come, and its text can depend on the token before. So the text is spelled from the last but one place at which it was
 * whole. */
static rf_status stream(rf_run_job *job, const int32_t *ids, int count, bool ended) {
    const rf_callbacks *callbacks = &job->engine->callbacks;
    if (job->batch || job->engine->world.rank != 0 || !callbacks->text || count == 0) return RF_OK;
    char *text = NULL;
    RF_TRY(spell(job, 0, ids + job->streamed.first, count - job->streamed.first, &text));
    const size_t length = strlen(text);
    size_t end = length;
    while (!ended && end >= 3 && memcmp(text + end - 3, REPLACEMENT, 3) == 0) end -= 3;
    const bool grew = end > job->streamed.bytes;
    text[end] = '\0';
    if (grew) callbacks->text(text + job->streamed.bytes, callbacks->user);
    if (grew) job->streamed.bytes = end;
    free(text);
    if (!grew || end < length) return RF_OK;

    job->streamed.first = job->streamed.whole;
    job->streamed.whole = count;
    RF_TRY(spell(job, 0, ids + job->streamed.first, count - job->streamed.first, &text));
    job->streamed.bytes = strlen(text);
    free(text);
    return RF_OK;
}

typedef struct {
    rf_run_job *job;
    rf_answer *answers;
    void (*stepped)(void *);
    void *context;
} listener;

static rf_status hear_step(void *context) {
    const listener *to = context;
    to->stepped(to->context);
    return stream(to->job, to->answers[0].ids, to->answers[0].count, false);
}

/* Reading the weights sets the pace of a step, so the seat that projects fastest leads. */
static int choose_leader(const rf_run_job *job, const rf_group *group) {
    const rf_power *powers = job->engine->powers;
    int leader = 0;
    for (int seat = 1; seat < group->seats; seat++)
        if (powers[group->ranks[seat]].projection > powers[group->ranks[leader]].projection) leader = seat;
    return leader;
}

static rf_status generate(rf_run_job *job, const rf_pass *pass, rf_reply *replies, listener *to) {
    rf_answer *answers = to->answers;
    bool any = false;
    for (int s = 0; s < pass->pack.sequence_count; s++) {
        const rf_sequence *sequence = &pass->pack.sequences[s];
        RF_TRY(RF_NEW(answers[s].ids, sequence->generate));
        replies[s].generated_ids = answers[s].ids;
        answers[s].turn_end = job->prompts.at[sequence->request].turn_end;
        any = any || sequence->generate > 0;
    }
    if (!any) return RF_OK;

    RF_TRY(rf_decode(&(rf_decoder){&pass->prefill, &pass->group, choose_leader(job, &pass->group), &job->generation,
                                   answers, hear_step, to}));
    for (int s = 0; s < pass->pack.sequence_count; s++) {
        replies[s].generated_count = answers[s].count;
        if (answers[s].count > 0) replies[s].next_token = answers[s].ids[0]; /* a penalty may have changed it */
    }
    return RF_OK;
}

rf_status rf_answers_generate(rf_run_job *job, const rf_pass *pass, rf_reply *replies, void (*stepped)(void *),
                              void *context) {
    const double start = rf_now();
    rf_answer *answers = NULL;
    RF_TRY(RF_NEW(answers, pass->pack.sequence_count));
    const rf_status status = generate(job, pass, replies, &(listener){job, answers, stepped, context});
    free(answers);
    if (pass->pack.generated > 0) job->account.generate_seconds += rf_now() - start;
    return status;
}

rf_status rf_answers_spell(rf_run_job *job, int request) {
    const rf_tokenizer *tokenizer = job->engine->reader.tokenizer;
    const rf_prompt *prompt = &job->prompts.at[request];
    rf_reply *reply = &rf_result_replies(job->result)[request];
    char *text = NULL, *next = NULL;
    RF_TRY(spell(job, request, reply->generated_ids, reply->generated_count, &text));
    reply->text = text;
    RF_TRY(stream(job, reply->generated_ids, reply->generated_count, true));
    if (tokenizer) RF_TRY(decode(tokenizer, &reply->next_token, 1, &next));
    reply->next_text = next;
    reply->cut_tokens = prompt->cut;
    if (job->methods.count > 1) {
        reply->attention = strdup(rf_request_method(job, request)->name.text);
        reply->calibration_hash = strdup(rf_request_method(job, request)->hash.text);
    }
    reply->id = strdup(prompt->id);
    return reply->id ? RF_OK : rf_fail("out of host memory for the results.");
}
