/* The online softmax, in base 2. */
#ifndef RF_KERNELS_CUDA_ATTENTION_SOFTMAX_CUH
#define RF_KERNELS_CUDA_ATTENTION_SOFTMAX_CUH

#include <cfloat>

#include "kernels/cuda/attention/work.cuh"
#include "kernels/cuda/vector.cuh"

namespace rf {

/* The state of a warp's rows. */
template <int SLABS, int DIM>
struct Running {
    PerRow<SLABS> max; /* of scale * log2(e) * q.k */
    PerRow<SLABS> sum; /* of this thread's columns only: the quad adds up at the very end */
    float out[SLABS][DIM / 8][4];
};

/* A tile's exponentials in 16 bits, as the A operands of the product with V: one for each 16 keys. */
template <int SLABS, int KEYS = RF_TILE_KEYS>
struct Weights {
    uint32_t at[SLABS][KEYS / 16][4];
};

/* The maximum starts finite, so nothing subtracts infinities. */
template <int SLABS, int DIM>
__device__ __forceinline__ void start(Running<SLABS, DIM> &running) {
    running = {};
#pragma unroll
    for (auto &slab : running.max.at) slab[0] = slab[1] = -FLT_MAX;
}

/* The largest score in the thread's share of each row. The gate and the softmax both start from these. Each row has
 * two chains of comparisons, since a warp that is alone at work would wait for every link of one. */
template <int SLABS, int KEYS>
__device__ __forceinline__ PerRow<SLABS> thread_maxima(const Scores<SLABS, KEYS> &scores) {
    PerRow<SLABS> maxima;
#pragma unroll
    for (int row = 0; row < 2 * SLABS; row++) {
        const int slab = row / 2, half = row % 2;
        float low = scores.at[slab][0][2 * half], high = scores.at[slab][0][2 * half + 1];
#pragma unroll
        for (int n = 1; n < KEYS / 8; n++) {
            low = fmaxf(low, scores.at[slab][n][2 * half]);
            high = fmaxf(high, scores.at[slab][n][2 * half + 1]);
        }
        maxima.at[slab][half] = fmaxf(low, high);
    }
    return maxima;
}

/* What the output must be multiplied by, now that the maxima are higher. */
template <int SLABS>
struct Rise {
    bool any; /* in the whole warp */
    PerRow<SLABS> factor;
};

/* Raises the running maxima to cover a tile, and the sums follow. Far into a long row they seldom rise, and then the
 * warp skips the rescaling, which would multiply by exactly 1. */
template <int SLABS, int DIM>
__device__ __forceinline__ Rise<SLABS> raise_maxima(Running<SLABS, DIM> &running, PerRow<SLABS> maxima, float scale) {
    bool rises = false;
#pragma unroll
    for (int row = 0; row < 2 * SLABS; row++) {
        maxima.at[row / 2][row % 2] *= scale * LOG2_E;
        rises |= maxima.at[row / 2][row % 2] > running.max.at[row / 2][row % 2];
    }
    Rise<SLABS> rise = {__any_sync(ALL_LANES, rises) != 0, {}};
    if (!rise.any) return rise;

#pragma unroll
    for (int row = 0; row < 2 * SLABS; row++) {
        const int slab = row / 2, half = row % 2;
        const float top = fmaxf(running.max.at[slab][half], reduce_lanes<Max>(maxima.at[slab][half], QUAD));
        rise.factor.at[slab][half] = fast_exp2(running.max.at[slab][half] - top);
        running.max.at[slab][half] = top;
        running.sum.at[slab][half] *= rise.factor.at[slab][half];
    }
    return rise;
}

template <int SLABS, int DIM>
__device__ __forceinline__ void rescale(Running<SLABS, DIM> &running, const Rise<SLABS> &rise) {
    if (!rise.any) return;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
#pragma unroll
        for (int i = 0; i < DIM / 2; i++) running.out[slab][i / 4][i % 4] *= rise.factor.at[slab][i % 4 / 2];
    }
}

/* Turns scores that the maxima cover into their exponentials, and adds those to the sums. */
template <int SLABS, int DIM, int KEYS>
__device__ __forceinline__ void exponentiate(Running<SLABS, DIM> &running, Scores<SLABS, KEYS> &scores, float scale) {
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
#pragma unroll
        for (int row = 0; row < 2 * SLABS; row++) {
            const int slab = row / 2, half = row % 2;
            float &low = scores.at[slab][n][2 * half], &high = scores.at[slab][n][2 * half + 1];
            low = fast_exp2(fmaf(low, scale * LOG2_E, -running.max.at[slab][half]));
            high = fast_exp2(fmaf(high, scale * LOG2_E, -running.max.at[slab][half]));
            running.sum.at[slab][half] += low + high;
        }
    }
}

template <class T, int SLABS, int KEYS>
__device__ __forceinline__ Weights<SLABS, KEYS> rounded(const Scores<SLABS, KEYS> &exponentials) {
    Weights<SLABS, KEYS> weights;
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
#pragma unroll
        for (int row = 0; row < 2 * SLABS; row++) {
            const int slab = row / 2, half = row % 2;
            const float low = exponentials.at[slab][n][2 * half], high = exponentials.at[slab][n][2 * half + 1];
            weights.at[slab][n / 2][2 * (n % 2) + half] = pack<T>(low, high);
        }
    }
    return weights;
}

/* All of those, on a kept tile. The caller then adds weights x V to the output, before the next tile. */
template <class T, int SLABS, int DIM, int KEYS>
__device__ __forceinline__ Weights<SLABS, KEYS> softmax(Running<SLABS, DIM> &running, Scores<SLABS, KEYS> &scores,
                                                        const PerRow<SLABS> &maxima, float scale) {
    rescale(running, raise_maxima(running, maxima, scale));
    exponentiate(running, scores, scale);
    return rounded<T>(scores);
}

} // namespace rf
#endif
