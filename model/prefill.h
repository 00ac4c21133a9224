/* One rank's part in the prefill of one pack. */
#ifndef RF_MODEL_PREFILL_H
#define RF_MODEL_PREFILL_H

#include "dist/ring.h"
#include "model/checkpoint/weights.h"
#include "model/kv_file.h"
#include "model/schedule.h"
#include "model/sparse/sparsity.h"

typedef struct rf_prefill rf_prefill;

/* Any of the functions may be NULL. */
typedef struct {
    /* With the device idle. The workspace holds the layer's keys and values, and any tile scores (-infinity for
     * others) and kept tiles. */
    rf_status (*layer_done)(void *context, const rf_prefill *prefill, int layer);
    void (*progress)(void *context, int layers_done);
    void *context;
    /* On every rank, once the layer's queries and keys are queued, with the ring between passes. */
    rf_status (*attending)(void *context, rf_prefill *prefill, int layer, const rf_attention *call);
} rf_observer;

/* The blocks that went on after a layer at which a pruner dropped some. */
typedef struct {
    int layer;
    rf_block *own_before; /* on the device: the own blocks of the layers up to that one */
    int blocks_before;
    rf_pack pack;
    rf_layout layout;
    rf_route route;
} rf_cut;

struct rf_prefill {
    /* Set by the caller, and kept alive by it. */
    const rf_config *config;
    const rf_weights *weights;
    const rf_layout *layout;           /* as first dealt */
    const rf_capability *capabilities; /* by ring rank */
    const rf_route *route;             /* on that layout, and later that of the last cut */
    const rf_sparsity *sparsity;
    rf_outputs outputs;
    const rf_kv_source *cache; /* if the pack has cached tokens */

    rf_device *device;
    rf_buffer buffer;
    rf_workspace space;
    rf_ring ring;

    bool *dropped; /* [route->blocks], from a pruner's verdict to the end of its layer */
    int cut_count;
    rf_cut cuts[RF_MOST_CUTS];
};

/* Takes the memory, and gives the device this rank's share of the ids. ranks: [route->ring_size]. Not collective. Close
 * the prefill after a failure too. */
rf_status rf_prefill_open(rf_prefill *prefill, rf_transport *transport, const int *ranks);
void rf_prefill_close(rf_prefill *prefill);

/* Runs a layer on this prefill's shapes, attending to no keys, and waits for it. CUDA loads a kernel at its first
 * launch and may hold the host until the GPU is idle: inside the ring, no deadline would reach that wait. */
rf_status rf_warm_up(rf_prefill *prefill);

/* The forward pass, which runs once. Collective over the ring. The device is idle when it returns. */
rf_status rf_forward(rf_prefill *prefill, const rf_observer *observer);

/* For the sparse methods. It holds until blocks are dropped. */
rf_method_view rf_prefill_view(rf_prefill *prefill);

/* The rest waits for the device, so no queued work may be waiting for another rank. */

/* Gives the device a route's tables, ids and positions. The route has no more rows or blocks than the first. */
rf_status rf_prefill_follow(rf_prefill *prefill, const rf_route *route);

/* Gives the device this rank's part of a layer's cached keys and values. */
rf_status rf_prefill_load(const rf_prefill *prefill, int layer);

/* logits: [vocabulary], at the last position of the sequence that rf_ending_blocks()[ending] ends. */
rf_status rf_prefill_logits(const rf_prefill *prefill, int ending, float *logits);

/* logprobs[s]: [sequence s's tokens - 1], of each after the first. It fills in what this rank computed. */
rf_status rf_prefill_logprobs(const rf_prefill *prefill, float *const *logprobs);

/* Refuses a pruner that has no layer to cut after, or that the outputs rule out. The sparsity is bound. */
rf_status rf_pruning_check(const rf_sparsity *sparsity, const rf_config *config, rf_outputs outputs);

#endif
