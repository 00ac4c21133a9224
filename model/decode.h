/* Greedy decoding from the keys and values where a prefill left them. It is always dense.
 *
 * One rank, the leader, runs the model on the new tokens and keeps their keys and values. In each layer its queries go
 * to every rank, each attends to the keys that it holds, and the leader merges the partial results. */
#ifndef RF_MODEL_DECODE_H
#define RF_MODEL_DECODE_H

#include "dist/messages.h"
#include "model/checkpoint/generation.h"
#include "model/prefill.h"

typedef struct {
    int32_t *ids; /* [the sequence's `generate`]; the last is RF_NO_TOKEN if the logits were not finite */
    int count;
    int32_t turn_end; /* see rf_ends_answer */
    bool stopped;     /* `stepped` may set it, on every rank alike */
} rf_answer;

typedef struct {
    const rf_prefill *prefill;
    const rf_group *group;
    int leader;
    const rf_generation *generation;
    rf_answer *answers; /* [sequences], empty at first */
    rf_status (*stepped)(void *context);
    void *context;
} rf_decode_job;

/* Makes the answers, on every rank. Collective over the group. */
rf_status rf_decode(const rf_decode_job *decoder);

#endif
