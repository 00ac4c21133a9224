/* What came of a request: an rf_request_result that owns all that it points to. */
#ifndef RF_RUNTIME_REPLY_H
#define RF_RUNTIME_REPLY_H

#include <jansson.h>

#include "runtime/pass.h"

typedef rf_request_result rf_reply;

void rf_reply_free(rf_reply *reply);

/* Reads a pass that has run. Collective over its ring, and a failure breaks the world. All ranks get `tokens` and
 * `next_token`, which is RF_NO_TOKEN if the logits are not finite; ring rank 0 also gets the logits, if they are to be
 * kept, and any logprobs and perplexity. replies: [sequences], zeroed. */
rf_status rf_replies_gather(const rf_pass *pass, bool keep_logits, rf_reply *replies);

/* Fails if anything that was computed is NaN or infinite. */
rf_status rf_reply_check(const rf_reply *reply, rf_dtype dtype);

/* A sentence on why what was computed in this type is not finite. */
const char *rf_overflow_cure(rf_dtype dtype);

/* As bytes for another rank of the same job. */
rf_status rf_replies_put(const rf_reply *replies, int count, int vocabulary, char **data, size_t *bytes);
rf_status rf_reply_get(const char **bytes, rf_reply *reply);

/* Collective. Replaces the other ranks' replies with the root's. */
rf_status rf_replies_broadcast(rf_world *world, int root, rf_reply *replies, int count, int vocabulary);

/* NULL if memory runs out. */
json_t *rf_reply_json(const rf_reply *reply);

#endif
