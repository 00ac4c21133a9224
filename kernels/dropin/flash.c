/* The way into the drop-in: its checks, which all come before anything is written. */
#include <math.h>

#include "base/sizes.h"
#include "kernels/dropin/plan.h"

enum { MOST_TOKENS = 1 << 28 }; /* so that sums of a few lengths and positions fit an int */

static rf_status check_counts(const rf_flash_call *call) {
    const struct {
        const char *name;
        int value, least, most;
    } counts[] = {
        {"batch", call->batch, 0, INT32_MAX},
        {"queries", call->queries, 0, MOST_TOKENS},
        {"keys", call->keys, 0, MOST_TOKENS},
        {"heads", call->heads, 1, INT32_MAX},
        {"kv_heads", call->kv_heads, 1, INT32_MAX},
        {"type", (int)call->type, RF_FLASH_FP32, RF_FLASH_FP16},
        {"mask", (int)call->mask, RF_FLASH_CAUSAL, RF_FLASH_FULL},
        {"ahead", call->ahead, 0, call->mask == RF_FLASH_BAND ? INT32_MAX : 0},
        {"window", call->window, 0, INT32_MAX},
        {"threshold_blocks", call->threshold_blocks, call->thresholds != NULL, INT32_MAX},
        {"sink_tiles", call->sink_tiles, 0, INT32_MAX},
        {"first_position", call->first_position, 0, MOST_TOKENS},
        {"threads", call->threads, 0, INT32_MAX},
    };
    for (size_t i = 0; i < RF_COUNT(counts); i++)
        if (counts[i].value < counts[i].least || counts[i].value > counts[i].most)
            return rf_refuse("%s must be from %d to %d, not %d.", counts[i].name, counts[i].least, counts[i].most,
                             counts[i].value);
    return RF_OK;
}

static rf_status check_meaning(const rf_flash_call *call) {
    if (call->head_dim != 64 && call->head_dim != 128)
        return rf_refuse("attention has kernels for a head dim of 64 or 128, not %d.", call->head_dim);
    if (call->heads % call->kv_heads != 0)
        return rf_refuse("%d query heads cannot share %d KV heads evenly.", call->heads, call->kv_heads);
    if (!isfinite(call->scale) || call->scale < 0)
        return rf_refuse("scale must be a finite number above zero, not %g.", call->scale);
    if (call->thresholds && call->mask != RF_FLASH_CAUSAL)
        return rf_refuse("thresholds need causal attention, since BSFA is defined for no other.");
    if (call->thresholds && call->queries > call->keys)
        return rf_refuse("thresholds need a key for every query, but there are %d queries and %d keys.", call->queries,
                         call->keys);
    return RF_OK;
}

static rf_status check_tensor(const rf_flash_call *call, const char *name, rf_flash_tensor tensor, int rows) {
    if (!tensor.data && rows > 0) return rf_refuse("%s has no data.", name);
    const bool aligned = (uintptr_t)tensor.data % 16 == 0 && tensor.batch_stride % 8 == 0 &&
                         tensor.row_stride % 8 == 0 && tensor.head_stride % 8 == 0;
    if (call->type != RF_FLASH_FP32 && !aligned)
        return rf_refuse("on a GPU, the address and the strides of %s must be multiples of 16 bytes.", name);
    return RF_OK;
}

size_t rf_flash_workspace_bytes(const rf_flash_call *call) {
    /* Queries and keys may each start and end in mid-block. One entry more is for the kernel itself. */
    const int64_t blocks = rf_max(call->queries, 0) / RF_BLOCK_ROWS + rf_max(call->keys, 0) / RF_BLOCK_ROWS + 4;
    return (size_t)(rf_max(call->batch, 0) * blocks + 1) * sizeof(rf_block);
}

rf_status rf_flash_attention(const rf_flash_call *call) {
    RF_TRY(check_counts(call));
    RF_TRY(check_meaning(call));
    if (call->batch == 0 || call->queries == 0) return RF_OK;
    RF_TRY(check_tensor(call, "q", call->q, call->queries));
    RF_TRY(check_tensor(call, "k", call->k, call->keys));
    RF_TRY(check_tensor(call, "v", call->v, call->keys));
    RF_TRY(check_tensor(call, "out", call->out, call->queries));
    if (!call->workspace || (uintptr_t)call->workspace % 16 != 0)
        return rf_refuse("workspace must point to rf_flash_workspace_bytes() bytes, aligned to 16.");

    const rf_flash_plan plan = rf_flash_make_plan(call);
    return call->type == RF_FLASH_FP32 ? rf_flash_on_cpu(&plan) : rf_flash_on_gpu(&plan);
}
