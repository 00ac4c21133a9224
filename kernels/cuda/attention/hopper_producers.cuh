/* The warps of the Hopper kernel that fill its queues. They run ahead of the consumers, from one item into the next. */
#ifndef RF_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCERS_CUH
#define RF_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCERS_CUH

#include "kernels/cuda/attention/gate.cuh"
#include "kernels/cuda/attention/hopper_shared.cuh"
#include "kernels/cuda/attention/state.cuh"
#include "kernels/cuda/gpu.h"

namespace rf {

/* How the grid shares out the items, of which the first are the longest. The first `persistent` blocks are dealt two
 * each, forwards and then backwards, and then take the next that nobody has until none is left. Any later block takes
 * one that has work, and ends. */
struct Schedule {
    int items, sweep_heads;
    int blocks, persistent;
    bool short_batches;
    ItemCounter *counter;
};

/* The `nth` item that this block takes, which may lie past the last. */
__device__ __forceinline__ int take_item(const Schedule &schedule, int nth) {
    const int block = static_cast<int>(blockIdx.x), dealt = 2 * schedule.persistent;
    if (block < schedule.persistent && nth < 2) return nth == 0 ? block : dealt - 1 - block;
    return dealt + atomicAdd(&schedule.counter->taken, 1);
}

/* The last block to stop taking items leaves the counter ready for the next launch. */
__device__ __forceinline__ void stop_taking_items(const Schedule &schedule) {
    __threadfence();
    if (atomicAdd(&schedule.counter->blocks_done, 1) == schedule.blocks - 1) *schedule.counter = {};
}

/* Queues the tiles of shared.work as the batches from `listed` on. Returns how many: none if there is nothing to do. */
template <class Shared>
__device__ __forceinline__ int list_item(const rf_attention &call, const Schedule &schedule, uint32_t listed,
                                         Shared &shared) {
    int place = HopperVisit::first_place(call);
    for (int made = 0;; made++) {
        Batch &batch = shared.batches.reserve(listed + made);
        const int count = batch.visit.next_batch(call, shared.work, place, schedule.short_batches);
        const bool first = made == 0, last = place >= HopperVisit::end_place(call);
        if (first && count == 0 && only_updates_state(call)) return 0;

        if (thread_index() == CONSUMERS) {
            if (count % 2 == 1) batch.visit.tiles[count] = {0, 0, 0, true, false, false};
            batch.work = shared.work;
            batch.count = count;
            batch.first = first;
            batch.last = last;
            shared.batches.publish(listed + made);
        }
        if (last) return made + 1;
    }
}

/* An item is taken only once its first batch has a slot, so a block holds at most one beyond that in hand. */
template <class Shared>
__device__ __forceinline__ void list_items(const rf_attention &call, const Schedule &schedule, Shared &shared) {
    const bool leads = thread_index() == CONSUMERS, persistent = static_cast<int>(blockIdx.x) < schedule.persistent;
    uint32_t listed = 0;
    for (int nth = 0; persistent || listed == 0; nth++) {
        if (leads) {
            shared.batches.reserve(listed);
            const int item = take_item(schedule, nth);
            shared.has_work = item < schedule.items;
            if (shared.has_work) shared.work = find_work(call, schedule.sweep_heads, item);
        }
        meet_at(LISTER_BARRIER, LISTERS); /* the item is there */
        if (!shared.has_work) break;
        listed += list_item(call, schedule, listed, shared);
    }
    if (!leads) return;

    stop_taking_items(schedule);
    shared.batches.reserve(listed).count = NO_MORE_WORK;
    shared.batches.publish(listed);
    shared.batches.reserve(listed + 2); /* until all have read it, some warp is in a wait that is bounded */
}

/* Queues the K or the V of the step that starts with `tiles`, as entry n. */
template <int DIM, int KEYS, int SLOTS>
__device__ __forceinline__ void fetch_step(Queue<Boxes<DIM, KEYS>, SLOTS> &queue, uint32_t n, const CUtensorMap &map,
                                           int head, const Tile *tiles) {
    Boxes<DIM, KEYS> &boxes = queue.reserve(n);
    const uint32_t mbarrier = queue.publish_when_copied(n);
#pragma unroll
    for (int i = 0; i < KEYS / RF_TILE_KEYS; i++) boxes.fetch(i, map, head, tiles[i].row, tiles[i].keys, mbarrier);
}

/* A block's queries travel as two tiles of keys would, so a short block lies at the end of its 128 rows. */
template <int DIM, bool GATED>
__device__ __forceinline__ void fetch_queries(const rf_attention &call, const CUtensorMap &map, const Work &work,
                                              uint32_t n, HopperShared<DIM, GATED> &shared) {
    const int early_rows = max(work.block.rows - RF_TILE_KEYS, 0);
    Tile halves[2] = {};
    halves[0].row = work.block.row;
    halves[0].keys = early_rows;
    halves[1].row = work.block.row + early_rows;
    halves[1].keys = work.block.rows - early_rows;
#pragma unroll
    for (int i = 0; i < shared.QUERY_SLOTS; i++) fetch_step(shared.keys, n + i, map, work.head, &halves[i]);

    const SavedSlab<DIM> *saved = saved_slabs<DIM>(call, work);
    for (int slab = 0; call.resume && slab < CONSUMER_WARPS; slab++) prefetch(&saved[slab], sizeof *saved);
}

/* One thread. */
template <class Shared>
__device__ __forceinline__ void load_keys(const rf_attention &call, const CUtensorMap &q_map, const CUtensorMap &k_map,
                                          Shared &shared) {
    uint32_t fetched = 0;
    for (uint32_t n = 0;; n++) {
        const Batch &batch = shared.batches.take_or_trap(n);
        const int count = batch.count;
        if (batch.brings_queries()) {
            fetch_queries(call, q_map, batch.work, fetched, shared);
            fetched += shared.QUERY_SLOTS;
        }
        for (int i = 0; i < count; i += shared.STEP_TILES) {
            fetch_step(shared.keys, fetched++, k_map, batch.work.kv_head, &batch.visit.tiles[i]);
        }
        shared.batches.release(n);
        if (count == NO_MORE_WORK) return;
    }
}

/* One thread fetches each step's V as soon as it is sure to be kept, and writes the counts and the reports. */
template <int DIM, bool GATED>
struct ValueLoader {
    const rf_attention &call;
    const CUtensorMap &map;
    HopperShared<DIM, GATED> &shared;
    uint32_t keys_seen = 0, polls = 0, fetched = 0;

    __device__ __forceinline__ void fetch(const Batch &batch, int tile) {
        fetch_step(shared.values, fetched++, map, batch.work.kv_head, &batch.visit.tiles[tile]);
    }

    __device__ __forceinline__ void pass_keys() {
        shared.keys.take(keys_seen);
        shared.keys.release(keys_seen++);
    }

    /* Both return how many tiles were kept. */
    __device__ __forceinline__ int load_all(const Batch &batch) {
        for (int i = 0; i < batch.count; i += shared.STEP_TILES) fetch(batch, i);
        return batch.count;
    }

    __device__ __forceinline__ int load_kept(const Batch &batch) {
        for (int i = 0; batch.brings_queries() && i < shared.QUERY_SLOTS; i++) pass_keys();
        int kept = 0;
        for (int i = 0; i < batch.count; i++, polls++) {
            const Tile &tile = batch.visit.tiles[i];
            if (!tile.gated) fetch(batch, i);
            const bool keep = shared.polls.keeps(polls);
            if (keep && tile.gated) fetch(batch, i);
            if (tile.reported) report(call, batch.work, tile, shared.polls.score(polls), keep);
            pass_keys();
            kept += keep;
        }
        return kept;
    }

    __device__ __forceinline__ void run() {
        for (uint32_t n = 0;; n++) {
            const Batch &batch = shared.batches.take(n);
            const int count = batch.count;
            if (count > 0) count_tiles(call.counts, count, GATED ? load_kept(batch) : load_all(batch));
            shared.batches.release(n);
            if (count == NO_MORE_WORK) return;
        }
    }
};

} // namespace rf
#endif
