/* The steps of a transformer's layer, which forward.c and decode.c put in order. */
#ifndef RF_MODEL_LAYER_H
#define RF_MODEL_LAYER_H

#include "model/prefill.h"

/* ---- layer.c: the steps that need no other token, which prefill and decoding share. They only queue work. ---- */

static inline rf_tensor rf_keys(rf_tensor kv) { return rf_cols(kv, 0, kv.cols / 2); }
static inline rf_tensor rf_values(rf_tensor kv) { return rf_cols(kv, kv.cols / 2, kv.cols / 2); }

/* The tokens from a row on. */
rf_activations rf_activations_from(rf_activations tokens, int64_t first);

/* Sets x from the ids, and the angles from the positions; or only the angles. */
rf_status rf_embed(const rf_prefill *p, const rf_activations *tokens);
rf_status rf_set_angles(const rf_prefill *p, const rf_activations *tokens);

/* A layer is these four in turn, with attention, which overwrites q, after the second. */
rf_status rf_make_keys(const rf_prefill *p, int layer, const rf_activations *tokens, rf_tensor kv);
rf_status rf_make_queries(const rf_prefill *p, int layer, const rf_activations *tokens);
rf_status rf_add_attention(const rf_prefill *p, int layer, const rf_activations *tokens);
rf_status rf_add_mlp(const rf_prefill *p, int layer, const rf_activations *tokens);

/* The output head, in two steps so that rows from several places can share the second. */
rf_status rf_final_norm(const rf_prefill *p, rf_tensor normed, rf_tensor x);
rf_status rf_predict_logits(const rf_prefill *p, rf_tensor logits, rf_tensor normed);

/* ---- attend.c: the methods' decisions, and then a pass round the ring ---- */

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

/* ---- prune.c: dropping blocks between layers. Those that go on keep their positions, and are dealt out again. ---- */

/* Whether blocks may be dropped after this layer. */
bool rf_cuts_after(const rf_sparsity *sparsity, const rf_config *config, int layer);

/* Both are collective over the ring, which is between passes, and do nothing at other layers than those. */

/* Asks the pruner, while the layer's queries are there. `call` is for all of them and this rank's keys. */
rf_status rf_judge_blocks(rf_prefill *prefill, int layer, const rf_attention *call);

/* Once the layer has ended: moves the survivors' rows of the residual stream, and gives the prefill their route. */
rf_status rf_drop_blocks(rf_prefill *prefill, int layer);

#endif
