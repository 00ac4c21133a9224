#include "dist/placement.h"

#include "dist/cores.h"
#include "dist/gpus.h"

typedef struct {
    rf_host_gpus gpus;
    const rf_grant *grants;
    rf_place *places;
    int ranks;
} host;

static int gpu_of(const host *h, int rank) {
    const int ordinal = h->places[rank].gpu;
    return ordinal < 0 ? -1 : rf_find_gpu(&h->gpus, &h->grants[rank].gpus[ordinal]);
}

static bool share_a_gpu(const host *h, int a, int b) { return gpu_of(h, a) >= 0 && gpu_of(h, a) == gpu_of(h, b); }

static bool linked(const host *h, int a, int b) {
    const int from = gpu_of(h, a), to = gpu_of(h, b);
    return from >= 0 && to >= 0 && (h->gpus.at[from].links >> to & 1);
}

/* How many bridges and parts of the host hold the GPUs of both ranks. */
static int common_ancestors(const host *h, int a, int b) {
    int count = 0;
    for (hwloc_obj_t one = h->gpus.at[gpu_of(h, a)].device; one; one = one->parent)
        for (hwloc_obj_t other = h->gpus.at[gpu_of(h, b)].device; other; other = other->parent) count += one == other;
    return count;
}

/* Higher for ranks that should be neighbours on the ring. */
static int closeness(const host *h, int a, int b) {
    enum { LINKED = 1000, SAME_GPU = 2000 };
    if (gpu_of(h, a) < 0 || gpu_of(h, b) < 0) return CPU_EQUAL(&h->places[a].nodes, &h->places[b].nodes);
    if (share_a_gpu(h, a, b)) return SAME_GPU;
    return (linked(h, a, b) ? LINKED : 0) + common_ancestors(h, a, b);
}

static void join_ranks(const host *h, int from, int to) {
    rf_place *place = &h->places[from];
    place->nvlink = linked(h, from, to);
    place->blind = place->gpu >= 0;
    for (int ordinal = 0; ordinal < h->grants[from].gpu_count; ordinal++)
        if (rf_find_gpu(&h->gpus, &h->grants[from].gpus[ordinal]) == gpu_of(h, to)) place->blind = false;
    /* Behind one mask two processes see the same GPUs, unless the kernel keeps some from them. */
    place->isolated = place->blind && h->grants[from].gpu_mask == h->grants[to].gpu_mask;
}

/* From the first rank, always on to the closest that is left. NVLink joins GPUs in groups in which each reaches every
 * other (pairs, fours, or all through a switch), so this leaves a group only when it has placed all of it. */
static void order_ranks(const host *h) {
    for (int rank = 1; rank < h->ranks; rank++) h->places[rank].ring_rank = -1;
    int last = 0;
    for (int ring_rank = 1; ring_rank < h->ranks; ring_rank++) {
        int next = 0;
        for (int rank = 1; rank < h->ranks; rank++)
            if (h->places[rank].ring_rank < 0 && (next == 0 || closeness(h, last, rank) > closeness(h, last, next)))
                next = rank;
        h->places[next].ring_rank = ring_rank;
        h->places[next].shares_gpu = share_a_gpu(h, last, next);
        join_ranks(h, last, next);
        last = next;
    }
    join_ranks(h, last, 0);
}

static cpu_set_t cores_near_gpu(const host *h, int rank) {
    return rf_cpus_within(rf_gpu_home(&h->gpus, gpu_of(h, rank)), &h->grants[rank].binding);
}

/* A far core is better than a crowded one. */
static void move_near_gpu(const host *h, int rank) {
    const cpu_set_t near = cores_near_gpu(h, rank);
    int needed = 0;
    for (int other = 0; other < h->ranks; other++) {
        const cpu_set_t theirs = cores_near_gpu(h, other);
        if (CPU_EQUAL(&theirs, &near)) needed += RF_CORES_FOR_A_GPU;
    }
    if (!h->grants[rank].fixed && rf_count_cores(h->gpus.topology, &near) >= needed) h->places[rank].cores = near;
}

rf_status rf_place_ranks(hwloc_topology_t topology, const rf_grant *grants, int ranks, rf_place *places) {
    host h = {.grants = grants, .places = places, .ranks = ranks};
    for (int rank = 0; rank < ranks; rank++)
        places[rank] = (rf_place){.cores = grants[rank].binding, .given = grants[rank].binding};
    RF_TRY(rf_list_gpus(topology, grants, ranks, &h.gpus));
    rf_deal_gpus(&h.gpus, grants, ranks, places);
    for (int rank = 0; rank < ranks && h.gpus.count > 0; rank++) move_near_gpu(&h, rank);
    rf_deal_cores(topology, grants, ranks, places);
    for (int rank = 0; rank < ranks && h.gpus.count > 0; rank++)
        places[rank].far = !rf_has_any_of(rf_gpu_home(&h.gpus, gpu_of(&h, rank)), &places[rank].cores);
    order_ranks(&h);
    return RF_OK;
}

static bool sits_before(const rf_member *members, const rf_place *places, int a, int b) {
    return members[a].node != members[b].node ? members[a].node < members[b].node
                                              : places[a].ring_rank < places[b].ring_rank;
}

void rf_order_ring(const rf_member *members, const rf_place *places, int ranks, int *order) {
    for (int rank = 0; rank < ranks; rank++) {
        int ring_rank = rank;
        for (; ring_rank > 0 && sits_before(members, places, rank, order[ring_rank - 1]); ring_rank--)
            order[ring_rank] = order[ring_rank - 1];
        order[ring_rank] = rank;
    }
}

bool rf_is_confined(const rf_member *members, const rf_place *places, int rank) {
    const rf_place *place = &places[rank];
    if (place->idle_cores == 0) return false;
    rf_set_error("mpirun confines rank %d on %s to %d core%s while %d stand%s idle. Pass --bind-to none to mpirun.",
                 rank, members[rank].host, place->core_count, place->core_count > 1 ? "s" : "", place->idle_cores,
                 place->idle_cores > 1 ? "" : "s");
    return true;
}

bool rf_is_isolated(const rf_member *members, const rf_place *places, int rank) {
    if (!places[rank].isolated) return false;
    rf_set_error(
        "rank %d on %s cannot open its neighbour's GPU, and NCCL fails between such ranks. Ask Slurm for "
        "--gpus-per-node, not --gpus-per-task, and give a container all of the job's GPUs.",
        rank, members[rank].host);
    return true;
}
