/* The mask, which only edge tiles pay for. */
#ifndef RF_KERNELS_CUDA_ATTENTION_MASK_CUH
#define RF_KERNELS_CUDA_ATTENTION_MASK_CUH

#include "kernels/cuda/attention/visit.cuh"

namespace rf {

/* Sets the scores of hidden pairs to -infinity, in the `nth` tile of those that `scores` holds. The rows that pad a
 * short query block repeat its last query, here with its position too, so they cannot change a tile's score and need
 * no mask. */
template <int SLABS, int KEYS>
__device__ __forceinline__ void mask(Scores<SLABS, KEYS> &scores, const rf_attention &call, const Work &work,
                                     const Tile &tile, int nth = 0) {
    const int first_key = fragment_column() - (RF_TILE_KEYS - tile.keys); /* below 0 in the padding */
#pragma unroll
    for (int row = 0; row < 2 * SLABS; row++) {
        const int slab = row / 2, half = row % 2;
        const int query = work.block.position + min(fragment_row<SLABS>(slab, half), work.block.rows - 1);
        const int distance = query - tile.position - first_key;
#pragma unroll
        for (int i = 0; i < RF_TILE_KEYS / QUAD; i++) {
            const int column = i / 2 * 8 + i % 2;
            const bool visible = first_key >= -column && static_cast<uint32_t>(distance - column) < reach(call);
            if (!visible) scores.at[slab][nth * RF_TILE_KEYS / 8 + i / 2][2 * half + i % 2] = -INFINITY;
        }
    }
}

} // namespace rf
#endif
