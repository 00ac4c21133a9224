/* One layer's attention: the methods' decisions, and then a pass round the ring. */
#ifndef RF_MODEL_ATTEND_H
#define RF_MODEL_ATTEND_H

#include "model/prefill.h"

/* The dense call that turns all of this rank's queries into attention's output, for its own keys alone. */
rf_attention rf_attention_call(const rf_prefill *prefill, int layer, rf_tensor kv);

/* The same call for its query blocks from one on. */
rf_attention rf_attention_from(rf_attention call, int first_block);

/* Sets the call's list, unless the mix has no selector or its router sends the layer to dense attention. Collective
 * over the ring, which is between passes. */
rf_status rf_select(rf_prefill *prefill, const rf_mix *mix, int layer, rf_attention *call);

rf_gate rf_gate_of(const rf_prefill *prefill, const rf_mix *mix, int layer);

/* Attends the call's queries to every earlier key on the ring, whose pass has begun. Collective over the ring.
 * A row of the ring holds a token's keys and then its values. `queries` is the host's copy of the call's table. */
rf_status rf_attend(rf_prefill *prefill, rf_attention call, const rf_block *queries);

#endif
