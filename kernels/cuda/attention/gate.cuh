/* A tile's score, and the decision to keep it. */
#ifndef RF_KERNELS_CUDA_ATTENTION_GATE_CUH
#define RF_KERNELS_CUDA_ATTENTION_GATE_CUH

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/attention/visit.cuh"

namespace rf {

/* The tile's score is the largest of the threads' shares. One multiply-add a row serves both rules: the absolute one
 * takes off zero times the running maximum, which is finite. `so_far` must cover every earlier tile that was kept. */
template <int SLABS>
__device__ __forceinline__ float share_of_score(const rf_attention &call, const Work &work, const PerRow<SLABS> &maxima,
                                                const PerRow<SLABS> &so_far) {
    const auto of_row = [&](int row) {
        return fmaf(so_far.at[row / 2][row % 2], -work.unscale, maxima.at[row / 2][row % 2]);
    };
    float score = of_row(0);
#pragma unroll
    for (int row = 1; row < 2 * SLABS; row++) score = fmaxf(score, of_row(row));
    return score * call.scale;
}

/* One thread calls it. A margin above 0 is kept as one of 0 is, so only here is it cut down to that. */
__device__ __forceinline__ void report(const rf_attention &call, const Work &work, const Tile &tile, float score,
                                       bool keep) {
    const int index = tile.position / RF_TILE_KEYS;
    const bool below = index / RF_TILES_PER_BLOCK < work.block.position / RF_BLOCK_ROWS;
    if (below && call.scores.at && index < call.scores.tiles) {
        call.scores.at[work.slot * call.scores.tiles + index] = call.gate.lambda > 0 ? fminf(score, 0) : score;
    }
    if (keep && call.kept.bits && index / 32 < call.kept.words) {
        call.kept.bits[work.slot * call.kept.words + index / 32] |= 1U << index % 32;
    }
}

/* The gate of a block whose warps all compute. It lives in shared memory. */
template <int WARPS>
struct Gate {
    float of_warp[2][WARPS]; /* scores of this tile and the last, where they are reported */

    /* Whether the block keeps the `turn`th tile of a batch. This is a barrier. A tile reaches the threshold when any
     * thread's share does, so the decision costs a comparison and the barrier's own vote. */
    __device__ __forceinline__ bool keeps(const rf_attention &call, const Work &work, const Tile &tile, int turn,
                                          float score) {
        if (tile.reported) {
            score = reduce_lanes<Max>(score, WARP);
            if (lane_index() == 0) of_warp[turn & 1][warp_index()] = score;
        }
        const bool keep = __syncthreads_or(!tile.gated || score >= work.threshold);
        if (tile.reported && thread_index() == 0) {
            for (const float other : of_warp[turn & 1]) score = fmaxf(score, other);
            report(call, work, tile, score, keep);
        }
        return keep;
    }
};

/* One thread calls it. */
__device__ __forceinline__ void count_tiles(rf_tile_counts *counts, uint32_t scored, uint32_t kept) {
    if (!counts) return;
    atomicAdd(reinterpret_cast<unsigned long long *>(&counts->scored), scored);
    atomicAdd(reinterpret_cast<unsigned long long *>(&counts->kept), kept);
}

} // namespace rf
#endif
