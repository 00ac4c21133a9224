/* Which GPU and cores each rank takes, and the order of the ring. */
#ifndef RF_DIST_PLACEMENT_H
#define RF_DIST_PLACEMENT_H

#include <hwloc.h>
#include <sched.h>

#include "base/quota.h"
#include "dist/world.h"
#include "kernels/survey.h"

/* A rank on a GPU polls on one core, and its transport's thread on another. */
enum { RF_CORES_FOR_A_GPU = 2 };

/* What a rank was given at its start. */
typedef struct {
    cpu_set_t binding;
    cpu_set_t offered; /* what its launcher could have given it */
    bool fixed;        /* its binding is not to be narrowed */
    int threads;       /* asked for, or 0 */
    rf_limit quota;
    int gpu_count; /* 0 on every rank of a job on the CPU */
    rf_gpu gpus[RF_MOST_GPUS];
    uint64_t gpu_mask; /* a hash of CUDA_VISIBLE_DEVICES */
} rf_grant;

typedef struct {
    int gpu;         /* among those that the rank sees; -1 for none */
    char pci[16];    /* its address */
    bool shares_gpu; /* with the rank before */
    bool far;        /* none of the rank's cores is near its GPU */
    bool nvlink;     /* to the GPU of the next rank on this host, the first coming after the last */
    bool blind;      /* to that GPU, which is hidden from it */
    bool isolated;   /* and not by CUDA_VISIBLE_DEVICES, which NCCL sees through, but by a cgroup or a container */
    int ring_rank;   /* among the ranks of its host */
    cpu_set_t cores; /* as hardware threads */
    cpu_set_t given; /* its binding at the start */
    cpu_set_t nodes; /* of the memory beside those */
    int core_count;  /* whole cores, shared or not */
    double share;    /* of those cores, or of the quota, that falls to this rank */
    int threads;
    int idle_cores; /* that the launcher gave to no rank, if this rank could use more; else 0 */
    int idle_gpus;  /* that it sees and no rank takes */
} rf_place;

/* Places the ranks of one host. grants, places: [ranks]. */
rf_status rf_place_ranks(hwloc_topology_t topology, const rf_grant *grants, int ranks, rf_place *places);

/* The ring, from the places of all ranks: one host after another, so that it enters each once. order: [ranks]. */
void rf_order_ring(const rf_member *members, const rf_place *places, int ranks, int *order);

/* Whether the launcher confines a rank while cores stand idle. If so it sets the message, which every job shows. */
bool rf_is_confined(const rf_member *members, const rf_place *places, int rank);

/* The same, for whether a cgroup or a container keeps a rank from its neighbour's GPU. */
bool rf_is_isolated(const rf_member *members, const rf_place *places, int rank);

/* ---- On the real host, which finds what goes into the pure functions above, and acts on what comes out ---- */

/* Places this rank and binds the calling thread, and so those that it starts later. Collective; all ranks get the same
 * status. gpus: [gpu_count], those that this process sees, or none for a job on the CPU. threads: 0 for
 * OMP_NUM_THREADS, or else the rank's share. places, order: [world->size], the same on every rank. */
rf_status rf_place_world(rf_world *world, const rf_gpu *gpus, int gpu_count, int threads, rf_place *places, int *order);

/* Gives the calling thread back the cores that it had before. */
void rf_leave_place(const rf_place *place);

#endif
