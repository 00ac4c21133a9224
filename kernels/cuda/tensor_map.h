/* Tensor maps, which tell Hopper's copy engine (TMA) how a tensor lies in global memory. */
#ifndef RF_KERNELS_CUDA_TENSOR_MAP_H
#define RF_KERNELS_CUDA_TENSOR_MAP_H

#include <cuda.h>

#include "kernels/cuda/gpu.h"

namespace rf {

/* A box is RF_TILE_KEYS rows of one head, each as wide as the 128-byte swizzle in which it arrives. */
constexpr int BOX_COLUMNS = 64, BOX_ROW_BYTES = 2 * BOX_COLUMNS, BOX_BYTES = RF_TILE_KEYS * BOX_ROW_BYTES;

/* Maps a tensor of one row or more by (column, i, j, head), where the row is i + j and i is below RF_TILE_KEYS. What
 * lies outside a map arrives as zeros. So the box at i = count - RF_TILE_KEYS and j = first ends with the `count` rows
 * from `first` on, and holds nothing of their neighbours. */
rf_status map_heads(const Gpu &gpu, const rf_heads &tensor, int head_dim, CUtensorMap &map);

} // namespace rf
#endif
