#include "dist/placement.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

enum { MOST_HOST_GPUS = 64 };

typedef struct {
    const rf_gpu *id;
    hwloc_obj_t device; /* on the PCI bus; the whole host where hwloc does not know it */
    uint64_t links;     /* a bit for each GPU of the host that NVLink reaches */
    int users;
} host_gpu;

typedef struct {
    hwloc_topology_t topology;
    int ranks;
    const rf_grant *grants; /* [ranks] */
    rf_place *places;       /* [ranks] */

    int gpu_count;
    host_gpu gpus[MOST_HOST_GPUS]; /* all that any rank sees, told apart by UUID */
    uint64_t taken;                /* a bit for each that a rank has been given */
} host;

/* ---- Cores ---- */

/* The hardware threads of a set that lie in one part of the host. */
static cpu_set_t cpus_within(hwloc_obj_t part, const cpu_set_t *set) {
    cpu_set_t within = {0};
    for (int cpu = hwloc_bitmap_first(part->cpuset); cpu >= 0; cpu = hwloc_bitmap_next(part->cpuset, cpu))
        if (CPU_ISSET(cpu, set)) CPU_SET(cpu, &within);
    return within;
}

static bool has_any_of(hwloc_obj_t part, const cpu_set_t *set) {
    const cpu_set_t within = cpus_within(part, set);
    return CPU_COUNT(&within) > 0;
}

/* Walks, from NULL, through the cores that a set touches. In hwloc's order, neighbours share the most. */
static hwloc_obj_t next_core(hwloc_topology_t topology, const cpu_set_t *set, hwloc_obj_t core) {
    const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    do core = hwloc_get_next_obj_by_depth(topology, depth, core);
    while (core && !has_any_of(core, set));
    return core;
}

static int count_cores(hwloc_topology_t topology, const cpu_set_t *set) {
    int count = 0;
    for (hwloc_obj_t core = next_core(topology, set, NULL); core; core = next_core(topology, set, core)) count++;
    return count;
}

/* Gives each rank that has this pool a run of it, unless that would leave any of them short. */
static void divide(const host *h, cpu_set_t pool) {
    int sharers = 0, needed = 1;
    for (int rank = 0; rank < h->ranks; rank++) {
        const rf_grant *grant = &h->grants[rank];
        if (!CPU_EQUAL(&h->places[rank].cores, &pool)) continue;
        if (grant->fixed) return;
        needed = (int)rf_max(needed, grant->gpu_count > 0 ? RF_CORES_FOR_A_GPU : grant->threads);
        sharers++;
    }
    const int cores = count_cores(h->topology, &pool);
    if (sharers < 2 || cores / sharers < needed) return;

    hwloc_obj_t core = NULL;
    for (int rank = 0, turn = 0; rank < h->ranks; rank++) {
        cpu_set_t *own = &h->places[rank].cores;
        if (!CPU_EQUAL(own, &pool)) continue;
        CPU_ZERO(own);
        const int count = cores / sharers + (turn < cores % sharers);
        turn++;
        for (int i = 0; i < count; i++) {
            core = next_core(h->topology, &pool, core);
            const cpu_set_t threads = cpus_within(core, &pool);
            CPU_OR(own, own, &threads);
        }
    }
}

static double share_of_cores(const host *h, int rank) {
    const cpu_set_t *own = &h->places[rank].cores;
    double share = 0;
    for (hwloc_obj_t core = next_core(h->topology, own, NULL); core; core = next_core(h->topology, own, core)) {
        int sharers = 0;
        for (int other = 0; other < h->ranks; other++) sharers += has_any_of(core, &h->places[other].cores);
        share += 1.0 / sharers;
    }
    return share;
}

static double share_of_quota(const host *h, int rank) {
    int sharers = 0;
    for (int other = 0; other < h->ranks; other++)
        sharers += h->grants[other].quota.group == h->grants[rank].quota.group;
    return h->grants[rank].quota.amount / sharers;
}

static cpu_set_t memory_beside(hwloc_topology_t topology, const cpu_set_t *cores) {
    cpu_set_t nodes = {0};
    for (int i = 0; i < hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE); i++) {
        hwloc_obj_t node = hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, (unsigned)i);
        if (has_any_of(node, cores)) CPU_SET(node->os_index, &nodes);
    }
    return nodes;
}

static int cores_given_to_none(const host *h, const cpu_set_t *offered) {
    cpu_set_t given = {0};
    for (int rank = 0; rank < h->ranks; rank++) CPU_OR(&given, &given, &h->grants[rank].binding);
    int count = 0;
    for (hwloc_obj_t core = next_core(h->topology, offered, NULL); core; core = next_core(h->topology, offered, core))
        count += !has_any_of(core, &given);
    return count;
}

static void count_share(const host *h, int rank) {
    static const double ROUNDING = 1e-6; /* three thirds make a core */
    const rf_grant *grant = &h->grants[rank];
    rf_place *place = &h->places[rank];
    const double cores = share_of_cores(h, rank), quota = share_of_quota(h, rank);
    place->nodes = memory_beside(h->topology, &place->cores);
    place->core_count = count_cores(h->topology, &place->cores);
    place->share = fmin(cores, quota);
    place->threads = grant->threads > 0 ? grant->threads : (int)fmax(1, place->share + ROUNDING);

    double wanted = grant->threads > 0 ? grant->threads : HUGE_VAL;
    if (grant->gpu_count > 0) wanted = RF_CORES_FOR_A_GPU;
    if (cores + ROUNDING < fmin(wanted, quota)) place->idle_cores = cores_given_to_none(h, &grant->offered);
}

/* Each place comes with the cores that it may use, and ranks that come with the same ones divide them. */
static void deal_cores(const host *h) {
    for (int rank = 0; rank < h->ranks; rank++) divide(h, h->places[rank].cores);
    for (int rank = 0; rank < h->ranks; rank++) count_share(h, rank);
}

/* ---- GPUs ---- */

static uint64_t bit(int index) { return (uint64_t)1 << index; }

static int find_gpu(const host *h, const rf_gpu *id) {
    int index = 0;
    while (index < h->gpu_count && memcmp(h->gpus[index].id->uuid, id->uuid, sizeof id->uuid) != 0) index++;
    return index;
}

/* The smallest part of the host that holds both a GPU and some cores. */
static hwloc_obj_t gpu_home(const host *h, int gpu) {
    return hwloc_get_non_io_ancestor_obj(h->topology, h->gpus[gpu].device);
}

static void add_links_seen(host *h, const rf_grant *grant) {
    for (int from = 0; from < grant->gpu_count; from++)
        for (int to = 0; to < grant->gpu_count; to++)
            if (grant->gpus[from].links & bit(to))
                h->gpus[find_gpu(h, &grant->gpus[from])].links |= bit(find_gpu(h, &grant->gpus[to]));
}

/* The bit of the GPU that one of hwloc's objects stands for, or 0. */
static uint64_t bit_of(const host *h, hwloc_obj_t object) {
    for (int gpu = 0; gpu < h->gpu_count; gpu++)
        if (object->type == HWLOC_OBJ_OS_DEVICE && object->parent == h->gpus[gpu].device) return bit(gpu);
    return 0;
}

static void link_all(host *h, uint64_t group) {
    for (int gpu = 0; gpu < h->gpu_count; gpu++)
        if (group & bit(gpu)) h->gpus[gpu].links |= group & ~bit(gpu);
}

/* Only an hwloc that was built with NVML has this matrix. It also tells of GPUs that no one rank sees together. The
 * PCI devices in it are NVSwitches, which join all the GPUs that reach any of them. */
static void add_links_known_to_hwloc(host *h) {
    struct hwloc_distances_s *matrix = NULL;
    unsigned found = 1;
    if (hwloc_distances_get_by_name(h->topology, "NVLinkBandwidth", &found, &matrix, 0) != 0 || !found) return;
    const size_t size = matrix->nbobjs;
    uint64_t switched = 0;
    for (size_t pair = 0; pair < size * size; pair++) {
        hwloc_obj_t one = matrix->objs[pair / size], other = matrix->objs[pair % size];
        if (matrix->values[pair] == 0) continue;
        link_all(h, bit_of(h, one) | bit_of(h, other));
        if (other->type == HWLOC_OBJ_PCI_DEVICE) switched |= bit_of(h, one);
    }
    link_all(h, switched);
    hwloc_distances_release(h->topology, matrix);
}

static rf_status list_gpus(host *h) {
    hwloc_topology_t topology = h->topology;
    for (const rf_grant *grant = h->grants; grant < h->grants + h->ranks; grant++) {
        for (const rf_gpu *id = grant->gpus; id < grant->gpus + grant->gpu_count; id++) {
            if (find_gpu(h, id) < h->gpu_count) continue;
            if (h->gpu_count == MOST_HOST_GPUS)
                return rf_refuse("a host shows more than %d GPUs. Hide some with CUDA_VISIBLE_DEVICES.", h->gpu_count);
            hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, id->pci);
            h->gpus[h->gpu_count++] = (host_gpu){.id = id, .device = device ? device : hwloc_get_root_obj(topology)};
        }
        add_links_seen(h, grant);
    }
    add_links_known_to_hwloc(h);
    return RF_OK;
}

/* The index among the host's of a GPU that a rank sees. */
static int seen(const host *h, int rank, int ordinal) { return find_gpu(h, &h->grants[rank].gpus[ordinal]); }

static void give(host *h, int rank, int ordinal) {
    rf_place *place = &h->places[rank];
    if (place->gpu >= 0) h->gpus[seen(h, rank, place->gpu)].users--;
    place->gpu = ordinal;
    h->gpus[seen(h, rank, ordinal)].users++;
    h->taken |= bit(seen(h, rank, ordinal));
}

/* The levels between a GPU's home and the rank's binding. Where some GPUs will stay idle, one that is linked to a GPU
 * in use comes before all that are not. */
static int distance(const host *h, int rank, int ordinal) {
    const int gpu = seen(h, rank, ordinal);
    int levels = 0;
    for (hwloc_obj_t part = gpu_home(h, gpu); part->parent; part = part->parent) {
        if (has_any_of(part, &h->grants[rank].binding)) break;
        levels++;
    }
    const bool wanted = h->gpu_count > h->ranks && (h->gpus[gpu].links & h->taken);
    return wanted ? levels - hwloc_topology_get_depth(h->topology) : levels;
}

/* The least used GPU that a rank sees, and of those the nearest. */
static int best_gpu(const host *h, int rank) {
    int best = 0;
    for (int ordinal = 1; ordinal < h->grants[rank].gpu_count; ordinal++) {
        const int more_users = h->gpus[seen(h, rank, ordinal)].users - h->gpus[seen(h, rank, best)].users;
        if (more_users < 0 || (more_users == 0 && distance(h, rank, ordinal) < distance(h, rank, best))) best = ordinal;
    }
    return best;
}

static bool is_free(const host *h, int rank, int ordinal) { return h->gpus[seen(h, rank, ordinal)].users == 0; }

/* Finds the rank a GPU of its own by moving others to ones that it cannot see: an augmenting path of the matching. */
static bool augment(host *h, int rank, uint64_t *tried) {
    for (int ordinal = 0; ordinal < h->grants[rank].gpu_count; ordinal++) {
        const int gpu = seen(h, rank, ordinal);
        if (*tried & bit(gpu)) continue;
        *tried |= bit(gpu);
        for (int user = 0; user < h->ranks; user++)
            if (h->places[user].gpu >= 0 && seen(h, user, h->places[user].gpu) == gpu) augment(h, user, tried);
        if (!is_free(h, rank, ordinal)) continue;
        give(h, rank, ordinal);
        return true;
    }
    return false;
}

static void deal_gpus(host *h) {
    const rf_grant *grants = h->grants;
    rf_place *places = h->places;
    const int ranks = h->ranks;
    for (int rank = 0; rank < ranks; rank++) places[rank].gpu = -1;
    if (h->gpu_count == 0) return;

    /* The nearest choose first, so that a rank far from every GPU does not take one from beside another. */
    for (int reach = 0; reach < hwloc_topology_get_depth(h->topology); reach++) {
        for (int rank = 0; rank < ranks; rank++) {
            if (places[rank].gpu >= 0) continue;
            const int best = best_gpu(h, rank);
            if (is_free(h, rank, best) && distance(h, rank, best) <= reach) give(h, rank, best);
        }
    }
    for (int rank = 0; rank < ranks; rank++)
        if (places[rank].gpu < 0) augment(h, rank, &(uint64_t){0});
    for (int rank = 0; rank < ranks; rank++)
        if (places[rank].gpu < 0) give(h, rank, best_gpu(h, rank));

    for (int rank = 0; rank < ranks; rank++) {
        snprintf(places[rank].pci, sizeof places[rank].pci, "%s", grants[rank].gpus[places[rank].gpu].pci);
        for (int ordinal = 0; ordinal < grants[rank].gpu_count; ordinal++)
            places[rank].idle_gpus += is_free(h, rank, ordinal);
    }
}

/* ---- The ring's order within the host ---- */

static int gpu_of(const host *h, int rank) {
    const int ordinal = h->places[rank].gpu;
    return ordinal < 0 ? -1 : seen(h, rank, ordinal);
}

static bool share_a_gpu(const host *h, int a, int b) { return gpu_of(h, a) >= 0 && gpu_of(h, a) == gpu_of(h, b); }

static bool linked(const host *h, int a, int b) {
    const int from = gpu_of(h, a), to = gpu_of(h, b);
    return from >= 0 && to >= 0 && (h->gpus[from].links >> to & 1);
}

/* How many bridges and parts of the host hold the GPUs of both ranks. */
static int common_ancestors(const host *h, int a, int b) {
    int count = 0;
    for (hwloc_obj_t one = h->gpus[gpu_of(h, a)].device; one; one = one->parent)
        for (hwloc_obj_t other = h->gpus[gpu_of(h, b)].device; other; other = other->parent) count += one == other;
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
        if (seen(h, from, ordinal) == gpu_of(h, to)) place->blind = false;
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

/* ---- All together ---- */

static cpu_set_t cores_near_gpu(const host *h, int rank) {
    return cpus_within(gpu_home(h, gpu_of(h, rank)), &h->grants[rank].binding);
}

/* A far core is better than a crowded one. */
static void move_near_gpu(const host *h, int rank) {
    const cpu_set_t near = cores_near_gpu(h, rank);
    int needed = 0;
    for (int other = 0; other < h->ranks; other++) {
        const cpu_set_t theirs = cores_near_gpu(h, other);
        if (CPU_EQUAL(&theirs, &near)) needed += RF_CORES_FOR_A_GPU;
    }
    if (!h->grants[rank].fixed && count_cores(h->topology, &near) >= needed) h->places[rank].cores = near;
}

rf_status rf_place_ranks(hwloc_topology_t topology, const rf_grant *grants, int ranks, rf_place *places) {
    host h = {.topology = topology, .grants = grants, .places = places, .ranks = ranks};
    for (int rank = 0; rank < ranks; rank++)
        places[rank] = (rf_place){.cores = grants[rank].binding, .given = grants[rank].binding};
    RF_TRY(list_gpus(&h));
    deal_gpus(&h);
    for (int rank = 0; rank < ranks && h.gpu_count > 0; rank++) move_near_gpu(&h, rank);
    deal_cores(&h);
    for (int rank = 0; rank < ranks && h.gpu_count > 0; rank++)
        places[rank].far = !has_any_of(gpu_home(&h, gpu_of(&h, rank)), &places[rank].cores);
    order_ranks(&h);
    return RF_OK;
}

static bool comes_before(const rf_member *members, const rf_place *places, int a, int b) {
    return members[a].node != members[b].node ? members[a].node < members[b].node
                                              : places[a].ring_rank < places[b].ring_rank;
}

void rf_order_ring(const rf_member *members, const rf_place *places, int ranks, int *order) {
    for (int rank = 0; rank < ranks; rank++) {
        int ring_rank = rank;
        for (; ring_rank > 0 && comes_before(members, places, rank, order[ring_rank - 1]); ring_rank--)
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
