#include "runtime/reply.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "model/decode.h"

void rf_reply_free(rf_reply *reply) {
    const void *owned[] = {reply->id,       reply->next_text,     reply->text,      reply->logits,
                           reply->logprobs, reply->generated_ids, reply->attention, reply->calibration_hash};
    for (size_t i = 0; i < RF_COUNT(owned); i++) free((void *)owned[i]);
    *reply = (rf_reply){0};
}

typedef struct {
    int32_t *tokens;
    float *logits; /* of one sequence */
    float **logprobs;
} gathering;

/* Each value is zero on all ranks but the one that computed it. */
static rf_status gather_logits(const rf_pass *pass, bool keep, rf_reply *replies, gathering *g) {
    const int vocabulary = pass->prefill.config->vocabulary, sequences = pass->pack.sequence_count;
    const rf_route *route = pass->prefill.route;
    const rf_block *endings = rf_ending_blocks(route);
    for (int s = 0, ending = 0; s < sequences; s++) {
        float *logits = g->logits;
        if (keep) RF_TRY(RF_NEW(logits, vocabulary));
        if (keep) replies[s].logits = logits;
        if (ending < route->ending_blocks && endings[ending].sequence == s) {
            RF_TRY(rf_prefill_logits(&pass->prefill, ending++, logits));
            g->tokens[s] = rf_best_token(logits, vocabulary);
        }
        if (keep) RF_TRY(rf_group_merge(&pass->group, logits, (size_t)vocabulary * sizeof *logits));
    }
    RF_TRY(rf_group_share(&pass->group, g->tokens, (size_t)sequences * sizeof *g->tokens));
    for (int s = 0; s < sequences; s++) replies[s].next_token = g->tokens[s];
    return RF_OK;
}

static rf_status gather_logprobs(const rf_pass *pass, rf_reply *replies, float **logprobs) {
    for (int s = 0; s < pass->pack.sequence_count; s++) {
        RF_TRY(RF_NEW(logprobs[s], replies[s].tokens - 1));
        replies[s].logprobs = logprobs[s];
    }
    RF_TRY(rf_prefill_logprobs(&pass->prefill, logprobs));
    for (int s = 0; s < pass->pack.sequence_count; s++) {
        const int64_t predicted = replies[s].tokens - 1;
        RF_TRY(rf_group_merge(&pass->group, logprobs[s], (size_t)predicted * sizeof(float)));
        double sum = 0;
        for (int64_t i = 0; i < predicted; i++) sum += logprobs[s][i];
        if (predicted > 0) replies[s].perplexity = exp(-sum / (double)predicted);
    }
    return RF_OK;
}

static rf_status gather(const rf_pass *pass, bool keep_logits, rf_reply *replies, gathering *g) {
    const int sequences = pass->pack.sequence_count;
    RF_TRY(RF_NEW(g->tokens, sequences));
    RF_TRY(RF_NEW(g->logits, pass->prefill.config->vocabulary));
    RF_TRY(RF_NEW(g->logprobs, sequences));
    const int dropped = rf_pack_rows(&pass->pack) - rf_pack_rows(pass->prefill.route->pack);
    for (int s = 0; s < sequences; s++) {
        const int tokens = pass->pack.sequences[s].tokens;
        replies[s] = (rf_reply){.tokens = tokens, .perplexity = NAN, .surviving_tokens = tokens - dropped};
    }
    RF_TRY(gather_logits(pass, keep_logits, replies, g));
    return pass->prefill.outputs.logprobs ? gather_logprobs(pass, replies, g->logprobs) : RF_OK;
}

rf_status rf_replies_gather(const rf_pass *pass, bool keep_logits, rf_reply *replies) {
    gathering g = {0};
    const rf_status status = gather(pass, keep_logits, replies, &g);
    if (status != RF_OK) pass->group.world->broken = true;
    free(g.tokens);
    free(g.logits);
    free(g.logprobs);
    return status;
}

const char *rf_overflow_cure(rf_dtype dtype) {
    return dtype == RF_F16 ? "fp16 may have overflowed: try --dtype bf16." : "The weights may be damaged.";
}

rf_status rf_reply_check(const rf_reply *reply, rf_dtype dtype) {
    bool finite = reply->next_token != RF_NO_TOKEN;
    for (int64_t i = 0; reply->logprobs && i < reply->tokens - 1; i++) finite = finite && isfinite(reply->logprobs[i]);
    if (finite && (reply->generated_count == 0 || reply->generated_ids[reply->generated_count - 1] != RF_NO_TOKEN))
        return RF_OK;
    return rf_fail("the result holds NaN or infinity. %s", rf_overflow_cure(dtype));
}

static void put_part(FILE *stream, const void *data, int64_t bytes) {
    if (!data) bytes = -1;
    fwrite(&bytes, sizeof bytes, 1, stream);
    if (bytes > 0) fwrite(data, (size_t)bytes, 1, stream);
}

static void put_reply(const rf_reply *reply, int vocabulary, FILE *stream) {
    const char *texts[] = {reply->id, reply->next_text, reply->text, reply->attention, reply->calibration_hash};
    fwrite(reply, sizeof *reply, 1, stream);
    for (size_t i = 0; i < RF_COUNT(texts); i++)
        put_part(stream, texts[i], texts[i] ? (int64_t)strlen(texts[i]) + 1 : 0);
    put_part(stream, reply->logits, vocabulary * (int64_t)sizeof(float));
    put_part(stream, reply->logprobs, (reply->tokens - 1) * (int64_t)sizeof(float));
    put_part(stream, reply->generated_ids, reply->generated_count * (int64_t)sizeof(int32_t));
}

static void *get_part(const char **from, rf_status *status) {
    int64_t bytes = 0;
    char *part = NULL;
    memcpy(&bytes, *from, sizeof bytes);
    if (bytes >= 0 && RF_NEW(part, bytes) != RF_OK) *status = RF_FAILED;
    if (part) memcpy(part, *from + sizeof bytes, (size_t)bytes);
    *from += sizeof bytes + (size_t)rf_max(bytes, 0);
    return part;
}

rf_status rf_reply_get(const char **bytes, rf_reply *reply) {
    rf_status status = RF_OK;
    rf_reply_free(reply);
    memcpy(reply, *bytes, sizeof *reply);
    *bytes += sizeof *reply;
    reply->id = get_part(bytes, &status);
    reply->next_text = get_part(bytes, &status);
    reply->text = get_part(bytes, &status);
    reply->attention = get_part(bytes, &status);
    reply->calibration_hash = get_part(bytes, &status);
    reply->logits = get_part(bytes, &status);
    reply->logprobs = get_part(bytes, &status);
    reply->generated_ids = get_part(bytes, &status);
    return status;
}

rf_status rf_replies_put(const rf_reply *replies, int count, int vocabulary, char **data, size_t *bytes) {
    FILE *stream = open_memstream(data, bytes);
    for (int i = 0; stream && i < count; i++) put_reply(&replies[i], vocabulary, stream);
    return stream && (ferror(stream) | fclose(stream)) == 0 ? RF_OK : rf_fail("out of host memory for the results.");
}

static rf_status broadcast(rf_world *world, int root, rf_reply *replies, int count, int vocabulary, char **data) {
    const bool sends = world->rank == root;
    size_t bytes = 0;
    RF_TRY(rf_agree(world, sends ? rf_replies_put(replies, count, vocabulary, data, &bytes) : RF_OK));
    RF_TRY(rf_broadcast(world, root, &bytes, sizeof bytes));
    RF_TRY(rf_agree(world, sends ? RF_OK : RF_NEW(*data, bytes)));
    RF_TRY(rf_broadcast(world, root, *data, bytes));
    rf_status status = RF_OK;
    const char *next = *data;
    for (int i = 0; i < count && next && !sends && status == RF_OK; i++) status = rf_reply_get(&next, &replies[i]);
    return rf_agree(world, status);
}

rf_status rf_replies_broadcast(rf_world *world, int root, rf_reply *replies, int count, int vocabulary) {
    char *data = NULL;
    const rf_status status = world->size > 1 ? broadcast(world, root, replies, count, vocabulary, &data) : RF_OK;
    free(data);
    return status;
}

json_t *rf_reply_json(const rf_reply *reply) {
    json_t *ids = json_array();
    for (int i = 0; i < reply->generated_count; i++) json_array_append_new(ids, json_integer(reply->generated_ids[i]));
    json_t *object =
        json_pack("{ss sI sI si so so ss sI}", "id", reply->id, "tokens", (json_int_t)reply->tokens, "cut_tokens",
                  (json_int_t)reply->cut_tokens, "next_token", reply->next_token, "perplexity",
                  isfinite(reply->perplexity) ? json_real(reply->perplexity) : json_null(), "generated_ids", ids,
                  "text", reply->text ? reply->text : "", "surviving_tokens", (json_int_t)reply->surviving_tokens);
    rf_provenance_put((rf_provenance){.attention = reply->attention, .calibration_hash = reply->calibration_hash},
                      object);
    return object;
}

char *rf_request_json(const rf_request_result *request) {
    json_t *object = rf_reply_json(request);
    char *line = json_dumps(object, JSON_REAL_PRECISION(10));
    json_decref(object);
    return line;
}
