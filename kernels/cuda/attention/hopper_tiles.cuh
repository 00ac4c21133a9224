/* Tiles of Q, K and V as TMA leaves them in shared memory, and the two products on them.
 *
 * A tile is a box for each 64 columns. In a box, the 16-byte chunk c of row r lies at place c ^ (r % 8), which wgmma
 * undoes from the bits of the address. So boxes are aligned to 8 rows, 1,024 bytes.
 *
 * Both products take their left side from registers. From shared memory, Q would add half to what Q K^T reads there at
 * 128 keys a step, and double it at 64. */
#ifndef RF_KERNELS_CUDA_ATTENTION_HOPPER_TILES_CUH
#define RF_KERNELS_CUDA_ATTENTION_HOPPER_TILES_CUH

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/ptx_sm90.cuh"
#include "kernels/cuda/tensor_map.h"

namespace rf {

constexpr int SWIZZLE_BYTES = 8 * BOX_ROW_BYTES;

/* One tile of rows or two. Where there are two, their boxes of the same columns are neighbours. */
template <int DIM, int ROWS>
struct alignas(SWIZZLE_BYTES) Boxes {
    char at[DIM / BOX_COLUMNS][ROWS][BOX_ROW_BYTES];

    /* Starts to fill the `nth` tile with zeros and then `count` rows of one head, from `first` on. */
    __device__ __forceinline__ void fetch(int nth, const CUtensorMap &map, int head, int first, int count,
                                          uint32_t mbarrier) {
#pragma unroll
        for (int box = 0; box < DIM / BOX_COLUMNS; box++) {
            const uint32_t to = shared_address(at[box]) + nth * BOX_BYTES;
            copy_box(to, map, box * BOX_COLUMNS, count - RF_TILE_KEYS, first, head, mbarrier);
        }
    }

    /* The address of a row's 16-byte chunk. */
    __device__ __forceinline__ uint32_t chunk(int row, int index) const {
        return shared_address(at[index / 8][row]) + (index % 8 ^ (row & 7)) * 16;
    }
};

/* A wgmma descriptor of the boxes from `offset` bytes on. It counts in 16 bytes: the start from bit 0, the leading
 * offset from bit 16, and the step from 8 rows to the next from bit 32. Bit 62 names the 128-byte swizzle. */
__device__ __forceinline__ uint64_t describe(uint32_t boxes, int offset, int leading_bytes) {
    const uint32_t low = (boxes >> 4 & 0x3fff) + (offset >> 4) + (leading_bytes >> 4 << 16);
    return uint64_t{1} << 62 | uint64_t{SWIZZLE_BYTES >> 4} << 32 | low;
}

/* Columns 16 step and on, of every key. They lie within one box, so the leading offset is not used. */
template <int DIM, int KEYS>
__device__ __forceinline__ uint64_t describe_keys(const Boxes<DIM, KEYS> &keys, int step) {
    return describe(shared_address(&keys), step / 4 * KEYS * BOX_ROW_BYTES + step % 4 * 32, 16);
}

/* Rows 16 step and on, whole. The leading offset goes from one box to the next. */
template <int DIM, int KEYS>
__device__ __forceinline__ uint64_t describe_values(const Boxes<DIM, KEYS> &values, int step) {
    return describe(shared_address(&values), step * 16 * BOX_ROW_BYTES, KEYS * BOX_ROW_BYTES);
}

template <class Element, int COUNT>
__device__ __forceinline__ void pin(Element (&registers)[COUNT]) {
#pragma unroll
    for (Element &element : registers) pin(element);
}

/* A warp's rows of Q, as an A operand for each 16 columns. */
template <int DIM>
struct QueryFragments {
    uint32_t at[DIM / 16][4];

    /* Lanes i and 16 + i name the place of the warp's row i. */
    template <int ROWS>
    __device__ __forceinline__ void load(const Boxes<DIM, ROWS> &boxes, int row) {
#pragma unroll
        for (int step = 0; step < DIM / 16; step++) {
            load_matrices(at[step], boxes.chunk(row, 2 * step + lane_index() / 16));
        }
    }
};

/* Starts scores = Q K^T. */
template <class T, int DIM, int KEYS>
__device__ __forceinline__ void start_scores(Scores<1, KEYS> &scores, const QueryFragments<DIM> &queries,
                                             const Boxes<DIM, KEYS> &keys) {
    fence_products();
#pragma unroll
    for (int step = 0; step < DIM / 16; step++) {
        wgmma<T, false>(scores.at[0], queries.at[step], describe_keys(keys, step), step > 0);
    }
    commit_products();
}

/* Starts out += weights V. */
template <class T, int DIM, int KEYS>
__device__ __forceinline__ void start_values(Running<1, DIM> &running, const Weights<1, KEYS> &weights,
                                             const Boxes<DIM, KEYS> &values) {
    fence_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
        wgmma<T, true>(running.out[0], weights.at[0][step], describe_values(values, step), true);
    }
    commit_products();
}

} // namespace rf
#endif
