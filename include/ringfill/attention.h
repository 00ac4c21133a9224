/* BSFA in the place of FlashAttention's forward pass. Link with -lringfill_attention, which needs no MPI.
 *
 * Any thread may call at any time, each with a workspace of its own. docs/apis.md has an example. */
#ifndef RINGFILL_ATTENTION_H
#define RINGFILL_ATTENTION_H

#include <stddef.h>
#include <stdint.h>

#include "ringfill/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The CPU takes fp32, and a GPU the other two. */
typedef enum { RF_FLASH_FP32, RF_FLASH_BF16, RF_FLASH_FP16 } rf_flash_type;

typedef enum {
    RF_FLASH_CAUSAL, /* a query sees no key after its own */
    RF_FLASH_BAND,   /* it sees `ahead` keys after its own too */
    RF_FLASH_FULL,   /* it sees them all */
} rf_flash_mask;

/* [batch, rows, heads, head dim]. Strides count elements, and a head's elements are adjacent. On a GPU the address and
 * the strides are multiples of 16 bytes. */
typedef struct {
    void *data;
    int64_t batch_stride, row_stride, head_stride;
} rf_flash_tensor;

/* Every pointer is to the memory of the device that runs the call. Zero is the default of whatever has one. */
typedef struct {
    int batch, queries, keys;
    int heads, kv_heads; /* query head h reads KV head h / (heads / kv_heads) */
    int head_dim;        /* 64 or 128 */
    rf_flash_type type;
    rf_flash_tensor q, k, v; /* what one sequence of the batch holds never reaches another */
    rf_flash_tensor out;     /* shaped like q; zeros for a query that sees no key */
    float scale;             /* of q.k; by default 1 / sqrt(head_dim) */

    /* The last query's own key is the last key, so query i's is key i + keys - queries. */
    rf_flash_mask mask;
    int ahead;
    int window; /* hides the keys that are this many or more before a query's own; by default none */

    /* The gate, for causal attention. Tiles of 128 queries by 64 keys lie on the grid of positions. One below the
     * diagonal is kept if its largest scale * q.k is at least thresholds[head, min(position / 128, blocks - 1)].
     * A call of one query is a step of decoding, and is dense. */
    const float *thresholds; /* [heads, threshold_blocks], or NULL for dense attention */
    int threshold_blocks;
    int sink_tiles;     /* the key tiles from position 0 that are kept whatever they score */
    int first_position; /* of the first key: above 0 where a cache has dropped earlier ones */

    float *lse;            /* optional: [batch, queries, heads], the log of the sum of exp(score), or -infinity */
    uint64_t *tile_counts; /* optional: the tiles scored are added to [0], and those kept to [1] */

    void *workspace; /* rf_flash_workspace_bytes() bytes, aligned to 16, in use for as long as the tensors are */
    int threads;     /* on the CPU; by default OpenMP's number */
    int gpu;         /* with bf16 and fp16: the CUDA device's ordinal */
    void *stream;    /* and a cudaStream_t of that device */
} rf_flash_call;

/* Reads the call's sizes alone. */
size_t rf_flash_workspace_bytes(const rf_flash_call *call);

/* On the CPU it returns with the result. On a GPU it queues kernels on the stream and returns: it allocates nothing,
 * waits for nothing, and leaves the thread's current device as it was.
 *
 * On compute capability 9.0, the first call for a GPU and a type first checks the hopper kernel, which borrows 41 MiB
 * and waits for the stream. If that kernel is wrong, a line on standard error says so and calls use mma. They also do
 * while a graph is captured before that check, and if the environment has RINGFILL_KERNEL=mma. */
rf_status rf_flash_attention(const rf_flash_call *call);

#ifdef __cplusplus
}
#endif
#endif
