/* What lies behind rf_engine, and what its jobs share. */
#ifndef RF_RUNTIME_ENGINE_H
#define RF_RUNTIME_ENGINE_H

#include "dist/placement.h"
#include "dist/transport.h"
#include "model/checkpoint/weights.h"
#include "ringfill.h"
#include "runtime/input/prompt.h"
#include "scheduler/layout.h"

struct rf_engine {
    rf_callbacks callbacks;
    rf_world world;
    rf_checkpoint *model;
    rf_reader reader; /* used on rank 0 */

    rf_place *places; /* by rank */
    rf_device *device;
    int threads;
    rf_transport *transport;
    int *ring_order; /* [ranks] */
    int ring_size;   /* the first so many of those take part in a prefill; the others sleep */

    rf_layout_kind layout;
    rf_capability *capabilities; /* by rank */
    bool measured;               /* their speeds are operations per second, and not mere proportions */

    bool loaded, warm;
    rf_weights weights;
    double load_seconds;
};

/* As rf_open, but stops at the devices, the transport and the ring's order: no model, no checks and no capabilities. */
rf_status rf_engine_open_bare(MPI_Comm comm, const rf_options *options, rf_engine **engine);

/* This rank's place in ring_order. */
static inline int rf_engine_ring_rank(const rf_engine *engine) {
    int ring_rank = 0;
    while (engine->ring_order[ring_rank] != engine->world.rank) ring_rank++;
    return ring_rank;
}

/* With the defaults in place of NULL: notes go to standard error. */
rf_callbacks rf_default_callbacks(rf_callbacks callbacks);

/* Tells the user something, on rank 0. */
void rf_engine_note(const rf_engine *engine, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The last thing that every public call does. If the ranks are out of step it ends the job, and does not return. */
rf_status rf_engine_conclude(rf_engine *engine, rf_status status);

/* Fails if the weights that this rank computes with may have changed. Call it before a result is kept. */
rf_status rf_engine_weights_unchanged(const rf_engine *engine);

/* The rest is collective, and gives every rank the same status unless it breaks the world. */

/* Sets places, device, threads, transport, ring_order and ring_size. */
rf_status rf_engine_open_devices(rf_engine *engine, const rf_options *options);

/* Sets capabilities: the ranks' speeds, as --speeds says, and their room in memory. */
rf_status rf_engine_weigh_ranks(rf_engine *engine, const char *speeds);

/* Brings the weights to the device, the first time. */
rf_status rf_engine_load(rf_engine *engine);

/* Hashes every weight, the first time, so that rf_checkpoint_provenance is complete. Call it before anything is saved
 * or reused, and only then: the ranks share the work, but it reads the whole checkpoint. */
rf_status rf_engine_hash_weights(rf_engine *engine);

/* Rank 0 reads prompts that the model can take, and all get them. Free them after a failure too. */
rf_status rf_engine_read_prompts(rf_engine *engine, const rf_input *inputs, int count, const rf_truncation *truncation,
                                 rf_cached_prefix prefix, rf_prompts *prompts);

#endif
