#include "kernels/cuda/tensor_map.h"

namespace rf {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

/* Through the runtime, since a program that links libcuda cannot start on a host without a driver. */
Encoder find_encoder() {
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
    return reinterpret_cast<Encoder>(function);
}

/* Drivers up to CUDA 13.1 may set a bit that does not suit a tensor under 128 KiB. CUTLASS clears it too. */
rf_status mend_small_map(CUtensorMap &map, uint64_t tensor_bytes) {
    int driver = 0;
    RF_CUDA_TRY(cudaDriverGetVersion(&driver));
    if (driver <= 13010 && tensor_bytes < uint64_t{128} << 10) map.opaque[1] &= ~(uint64_t{1} << 21);
    return RF_OK;
}

} // namespace

rf_status map_heads(const Gpu &gpu, const rf_heads &tensor, int head_dim, CUtensorMap &map) {
    static const Encoder encode = find_encoder();
    if (!encode) return rf_fail("the NVIDIA driver has no cuTensorMapEncodeTiled. Update it, or use --kernel mma.");

    const auto wide = [](int64_t count) { return static_cast<cuuint64_t>(count); };
    const cuuint64_t row_bytes = wide(2 * tensor.row_stride), head_bytes = wide(2 * tensor.head_stride);
    const cuuint64_t sizes[] = {wide(head_dim), RF_TILE_KEYS, wide(tensor.rows), wide(tensor.heads)};
    const cuuint64_t strides[] = {row_bytes, row_bytes, head_bytes};
    const cuuint32_t box[] = {BOX_COLUMNS, RF_TILE_KEYS, 1, 1}, steps[] = {1, 1, 1, 1};
    const auto type = gpu.dtype == RF_BF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    const CUresult result =
        encode(&map, type, 4, tensor.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) {
        return rf_fail(
            "the NVIDIA driver cannot map %lld rows of %d heads with strides of %lld and %lld (error %d). Use "
            "--kernel mma.",
            static_cast<long long>(tensor.rows), tensor.heads, static_cast<long long>(tensor.row_stride),
            static_cast<long long>(tensor.head_stride), result);
    }
    return mend_small_map(map, 2 * sizes[0] + (sizes[2] - 1) * row_bytes + (sizes[3] - 1) * head_bytes);
}

} // namespace rf
