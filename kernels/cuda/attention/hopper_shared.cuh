/* What the warps of the Hopper kernel share: three queues, and the polls that gate tiles. */
#ifndef RF_KERNELS_CUDA_ATTENTION_HOPPER_SHARED_CUH
#define RF_KERNELS_CUDA_ATTENTION_HOPPER_SHARED_CUH

#include "kernels/cuda/attention/hopper_tiles.cuh"
#include "kernels/cuda/attention/visit.cuh"

namespace rf {

constexpr int WARPGROUP = 4 * WARP;

/* The block's threads in order: the consumers, the producers that list tiles, and a warp each that loads K and V. */
constexpr int CONSUMER_WARPS = RF_BLOCK_ROWS / SLAB_ROWS, CONSUMERS = CONSUMER_WARPS * WARP, LISTERS = 2 * WARP;
constexpr int KEY_LOADER = CONSUMERS + LISTERS, VALUE_LOADER = KEY_LOADER + WARP, HOPPER_THREADS = VALUE_LOADER + WARP;

/* Named barriers. __syncthreads has 0, and each warpgroup of consumers has one for its turns. */
constexpr int LISTER_BARRIER = 1, TURN_BARRIERS = 2;

__device__ __forceinline__ void wait_phase(const uint64_t &mbarrier, uint32_t parity) {
    while (!phase_ends(shared_address(&mbarrier), parity)) continue;
}

/* No sound wait lasts much above a millisecond. One of these that sees the clock change three times, in 9 to 13 s, ends
 * the kernel with an error; a pause of the whole GPU, however long, is one change. That bounds every other wait too:
 * the listers stay until all warps are done, so whoever is stuck leaves them here, and if they are stuck themselves
 * they leave the loader of K here.
 *
 * Only producers call it, since ptxas holds code that can trap to the registers that the kernel started with. */
__device__ __forceinline__ void wait_phase_or_trap(const uint64_t &mbarrier, uint32_t parity) {
    if (phase_ends(shared_address(&mbarrier), parity)) return;
    uint32_t then = coarse_time(), changes = 0;
    while (!phase_ends(shared_address(&mbarrier), parity)) {
        const uint32_t now = coarse_time();
        changes += now != then;
        if (changes == 3) __trap();
        then = now;
    }
}

/* Entry n lies in slot n % SLOTS, and is phase n / SLOTS of that slot's mbarriers. One thread reserves and publishes
 * each entry, and every reader takes and releases it. */
template <class Entry, int SLOTS>
struct Queue {
    Entry slots[SLOTS];
    uint64_t filled[SLOTS], released[SLOTS];

    __device__ __forceinline__ void init(int readers) {
        for (uint64_t &mbarrier : filled) init_mbarrier(shared_address(&mbarrier), 1);
        for (uint64_t &mbarrier : released) init_mbarrier(shared_address(&mbarrier), readers);
    }

    __device__ __forceinline__ Entry &at(uint32_t n) { return slots[n % SLOTS]; }

    /* Waits until the slot's last entry, if it has had one, is released. */
    __device__ __forceinline__ Entry &reserve(uint32_t n) {
        wait_phase_or_trap(released[n % SLOTS], (n / SLOTS + 1) % 2);
        return at(n);
    }

    __device__ __forceinline__ void publish(uint32_t n) { arrive(shared_address(&filled[n % SLOTS])); }

    /* Publishes the entry once TMA has written all of it. Returns the mbarrier that the copies must name. */
    __device__ __forceinline__ uint32_t publish_when_copied(uint32_t n) {
        const uint32_t mbarrier = shared_address(&filled[n % SLOTS]);
        arrive_expecting(mbarrier, sizeof(Entry));
        return mbarrier;
    }

    __device__ __forceinline__ const Entry &take(uint32_t n) {
        wait_phase(filled[n % SLOTS], n / SLOTS % 2);
        return at(n);
    }

    __device__ __forceinline__ const Entry &take_or_trap(uint32_t n) {
        wait_phase_or_trap(filled[n % SLOTS], n / SLOTS % 2);
        return at(n);
    }

    /* Lane 0 speaks for its warp. */
    __device__ __forceinline__ void release(uint32_t n) {
        if (lane_index() == 0) arrive(shared_address(&released[n % SLOTS]));
    }
};

/* The consumers' votes on each tile. Its K is released only after its poll is read, so as many slots as K has are
 * enough. */
template <int SLOTS>
struct Polls {
    uint64_t closed[SLOTS];
    uint64_t votes[SLOTS];               /* a byte for each warp */
    float scores[SLOTS][CONSUMER_WARPS]; /* of a tile that is reported */

    __device__ __forceinline__ void init() {
        for (uint64_t &mbarrier : closed) init_mbarrier(shared_address(&mbarrier), CONSUMER_WARPS);
    }

    /* Casts and returns the warp's vote, from each thread's share of the score. One vote for a tile keeps it. */
    __device__ __forceinline__ bool vote(uint32_t n, const Tile &tile, float score, float threshold) {
        const bool keep = __any_sync(ALL_LANES, !tile.gated || score >= threshold);
        if (tile.reported) {
            score = reduce_lanes<Max>(score, WARP);
            if (lane_index() == 0) scores[n % SLOTS][warp_index()] = score;
        }
        if (lane_index() == 0) {
            reinterpret_cast<unsigned char *>(&votes[n % SLOTS])[warp_index()] = keep;
            arrive(shared_address(&closed[n % SLOTS]));
        }
        return keep;
    }

    /* Waits for all the votes. */
    __device__ __forceinline__ bool keeps(uint32_t n) {
        wait_phase(closed[n % SLOTS], n / SLOTS % 2);
        return votes[n % SLOTS] != 0;
    }

    __device__ __forceinline__ float score(uint32_t n) const {
        float top = -INFINITY;
        for (const float of_warp : scores[n % SLOTS]) top = fmaxf(top, of_warp);
        return top;
    }
};

using HopperVisit = Visit<LISTERS, 256, CONSUMERS, LISTER_BARRIER>;

/* A run of one item's tiles. An odd count is followed by a tile of no keys, which makes up the last pair. */
struct Batch {
    HopperVisit visit;
    Work work;
    int count;        /* of tiles, or NO_MORE_WORK. Only an item's last batch can have none */
    bool first, last; /* of the item's */

    __device__ __forceinline__ bool brings_queries() const { return count > 0 && first; }
};

constexpr int NO_MORE_WORK = -1;

template <int DIM, bool GATED>
struct HopperShared {
    static constexpr int STEP_TILES = GATED ? 1 : 2, STEP_KEYS = STEP_TILES * RF_TILE_KEYS;
    static constexpr int KEY_SLOTS = 8 / STEP_TILES, VALUE_SLOTS = 4 / STEP_TILES;
    static constexpr int QUERY_SLOTS = RF_BLOCK_ROWS / STEP_KEYS;

    Queue<Boxes<DIM, STEP_KEYS>, KEY_SLOTS> keys;     /* each item's Q, and then the K of its steps */
    Queue<Boxes<DIM, STEP_KEYS>, VALUE_SLOTS> values; /* the V of each step that is kept */
    Queue<Batch, 2> batches;
    Polls<KEY_SLOTS> polls;
    Work work; /* the item that is being listed, if there is one */
    bool has_work;

    /* Under a gate the loader of V reads the queue of keys too, which keeps the polls from overtaking it. */
    __device__ __forceinline__ void init() {
        keys.init(CONSUMER_WARPS + GATED);
        values.init(CONSUMER_WARPS);
        batches.init(CONSUMER_WARPS + 2);
        polls.init();
        publish_mbarriers();
    }
};

} // namespace rf
#endif
