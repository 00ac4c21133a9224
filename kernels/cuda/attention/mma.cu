/* Chooses the shape of the mma.sync kernel, and launches it. */
#include "kernels/cuda/attention/mma_kernel.cuh"
#include "kernels/cuda/launch.cuh"

namespace rf {
namespace {

template <class Block>
rf_status launch_blocks(Gpu &gpu, const rf_attention &call) {
    constexpr size_t bytes = sizeof(typename Block::Shared);
    const auto kernel = mma_kernel<Block>;
    RF_TRY(allow_shared_memory(kernel, bytes));
    const int sweep_heads = heads_in_sweep(call, gpu.properties.l2CacheSize);
    return launch(&gpu, {dim3(count_items(call)), Block::THREADS, bytes}, kernel, call, sweep_heads);
}

/* Two slabs a warp halve the reads of K and V from shared memory, which an H100's tensor cores would outrun. But four
 * such warps fill an SM only if a second block fits beside them. */
template <class T>
rf_status launch_best(Gpu &gpu, const rf_attention &call) {
    using Small = MmaBlock<T, 64, 2>;
    using Narrow = MmaBlock<T, 128, 1>;
    using Wide = MmaBlock<T, 128, 2>;
    static_assert(sizeof(typename Small::Shared) <= SM86_SHARED_BYTES);
    static_assert(sizeof(typename Narrow::Shared) <= SM86_SHARED_BYTES);

    if (call.head_dim == 64) return launch_blocks<Small>(gpu, call);
    const size_t wide_bytes = sizeof(typename Wide::Shared) + gpu.properties.reservedSharedMemPerBlock;
    if (2 * wide_bytes > gpu.properties.sharedMemPerMultiprocessor) return launch_blocks<Narrow>(gpu, call);

    /* Code built for sm_8x lacks the wide shape, also when a larger GPU runs it from PTX. */
    cudaFuncAttributes wide{};
    RF_CUDA_TRY(cudaFuncGetAttributes(&wide, reinterpret_cast<const void *>(mma_kernel<Wide>)));
    return wide.ptxVersion < 90 ? launch_blocks<Narrow>(gpu, call) : launch_blocks<Wide>(gpu, call);
}

} // namespace

rf_status attend_mma(Gpu &gpu, const rf_attention &call) { return RF_FOR_DTYPE(&gpu, launch_best)(gpu, call); }

} // namespace rf
