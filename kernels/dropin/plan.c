/* The kernels know one mask: a query sees the keys up to its own position, within a window. Every mask of the drop-in
 * is that one, with the queries moved ahead and the window widened by as much. */
#include "kernels/dropin/plan.h"

#include <math.h>

#include "base/sizes.h"

enum { MOST_HEADS = 1 << 24 }; /* in one call */

static rf_sequences sequences_at(int count, int64_t position, int rows) {
    const int blocks = rows ? (int)rf_ceil_div(position % RF_BLOCK_ROWS + rows, RF_BLOCK_ROWS) : 0;
    return (rf_sequences){count, (int)position, rows, blocks};
}

static void place(const rf_flash_call *r, int sequences, rf_flash_plan *plan) {
    /* Only the gate cares where the keys are. Without it, they make room for the queries that come before them. */
    const int64_t first_key = r->thresholds ? r->first_position : rf_max(r->queries - r->keys, 0);

    /* `own` is where causal queries would start. Moving them on shows them later keys, and at `past_all` every one. */
    const int64_t own = first_key + r->keys - r->queries;
    const int64_t past_all = rf_round_up(first_key + r->keys, RF_BLOCK_ROWS);
    int64_t first_query = own;
    if (r->mask == RF_FLASH_BAND) first_query = rf_min(own + r->ahead, past_all);
    if (r->mask == RF_FLASH_FULL) first_query = past_all;

    plan->queries = sequences_at(sequences, first_query, r->queries);
    plan->keys = sequences_at(sequences, first_key, r->keys);
    if (r->window > 0 && r->window < r->keys) plan->first.window = r->window + (int)(first_query - own);
}

/* A GPU is filled by one large call, but not by many small ones. The batch can be one call where it goes on along the
 * rows, as in FlashAttention's layout, or along the heads, as in a step of decoding from transformers' cache. */
static bool joins_along_rows(const rf_flash_call *r) {
    return (int64_t)r->batch * rf_max(r->queries, r->keys) <= INT32_MAX &&
           r->q.batch_stride == r->queries * r->q.row_stride && r->out.batch_stride == r->queries * r->out.row_stride &&
           r->k.batch_stride == r->keys * r->k.row_stride && r->v.batch_stride == r->keys * r->v.row_stride;
}

static bool joins_along_heads(const rf_flash_call *r) {
    return r->queries == 1 && (int64_t)r->batch * r->heads <= MOST_HEADS &&
           r->q.batch_stride == r->heads * r->q.head_stride && r->out.batch_stride == r->heads * r->out.head_stride &&
           r->k.batch_stride == r->kv_heads * r->k.head_stride && r->v.batch_stride == r->kv_heads * r->v.head_stride;
}

static rf_heads view(rf_flash_tensor tensor, int rows, int heads) {
    return (rf_heads){tensor.data, rows, heads, tensor.row_stride, tensor.head_stride};
}

rf_flash_plan rf_flash_make_plan(const rf_flash_call *r) {
    const int in_heads = joins_along_heads(r) ? r->batch : 1;
    const int in_rows = in_heads == 1 && joins_along_rows(r) ? r->batch : 1;
    rf_flash_plan plan = {.request = r, .calls = r->batch / (in_heads * in_rows)};
    rf_attention *call = &plan.first;
    *call = (rf_attention){
        .head_dim = r->head_dim,
        .scale = r->scale > 0 ? r->scale : 1 / sqrtf((float)r->head_dim),
        .q = view(r->q, in_rows * r->queries, in_heads * r->heads),
        .k = view(r->k, in_rows * r->keys, in_heads * r->kv_heads),
        .v = view(r->v, in_rows * r->keys, in_heads * r->kv_heads),
        .out = view(r->out, in_rows * r->queries, in_heads * r->heads),
        .span = RF_ALL_TILES,
        .lse = r->lse,
        .counts = (rf_tile_counts *)r->tile_counts,
    };
    if (r->queries > 1) call->gate = (rf_gate){r->thresholds, r->threshold_blocks, r->sink_tiles, 0};
    place(r, in_rows, &plan);
    call->queries = (rf_block_table){r->workspace, in_rows * plan.queries.blocks};
    call->keys = (rf_block_table){call->queries.at + call->queries.count, in_rows * plan.keys.blocks};
    return plan;
}

static void *sequence_of(const rf_flash_call *r, rf_flash_tensor tensor, int index) {
    const int64_t element_bytes = r->type == RF_FLASH_FP32 ? 4 : 2;
    return tensor.data ? (char *)tensor.data + index * tensor.batch_stride * element_bytes : NULL;
}

rf_attention rf_nth_call(const rf_flash_plan *plan, int index) {
    const rf_flash_call *r = plan->request;
    rf_attention call = plan->first;
    call.q.data = sequence_of(r, r->q, index);
    call.k.data = sequence_of(r, r->k, index);
    call.v.data = sequence_of(r, r->v, index);
    call.out.data = sequence_of(r, r->out, index);
    if (call.lse) call.lse += (int64_t)index * r->queries * r->heads;
    return call;
}
