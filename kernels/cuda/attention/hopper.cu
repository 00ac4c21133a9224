/* Checks that a GPU can run the Hopper kernel, and launches it. */
#include "kernels/cuda/attention/hopper_kernel.cuh"
#include "kernels/cuda/launch.cuh"

namespace rf {
namespace {

/* A persistent block for each SM, if there are items for that many. But NCCL's kernels can start only where a block has
 * ended, so beside transfers one SM in 16 gets its share of the items as blocks of one item each. */
Schedule plan_schedule(const Gpu &gpu, const rf_attention &call) {
    const int items = count_items(call), sms = gpu.properties.multiProcessorCount;
    Schedule schedule = {items,           heads_in_sweep(call, gpu.properties.l2CacheSize), 0, 0, gpu.short_batches,
                         gpu.item_counter};
    schedule.blocks = schedule.persistent = std::min(items, sms);
    if (call.beside_transfers && items > sms && sms > 1) {
        const int spare = std::max(sms / 16, 1);
        schedule.persistent = sms - spare;
        schedule.blocks = schedule.persistent + std::clamp(items - 2 * schedule.persistent, 0, items / sms * spare);
    }
    return schedule;
}

template <class T, int DIM, bool GATED>
rf_status launch_blocks(Gpu &gpu, const rf_attention &call) {
    CUtensorMap q_map{}, k_map{}, v_map{};
    if (call.keys.count > 0) {
        RF_TRY(map_heads(gpu, call.q, DIM, q_map));
        RF_TRY(map_heads(gpu, call.k, DIM, k_map));
        RF_TRY(map_heads(gpu, call.v, DIM, v_map));
    }
    constexpr size_t bytes = sizeof(HopperShared<DIM, GATED>);
    const auto kernel = hopper_kernel<T, DIM, GATED>;
    RF_TRY(allow_shared_memory(kernel, bytes));
    const Schedule schedule = plan_schedule(gpu, call);
    return launch(&gpu, {dim3(schedule.blocks), HOPPER_THREADS, bytes}, kernel, q_map, k_map, v_map, call, schedule);
}

/* A report of tiles needs each one's own vote, as a gate does. */
template <class T>
rf_status launch_best(Gpu &gpu, const rf_attention &call) {
    if (call.gate.thresholds || call.gate.lambda > 0 || call.scores.at || call.kept.bits) {
        return call.head_dim == 64 ? launch_blocks<T, 64, true>(gpu, call) : launch_blocks<T, 128, true>(gpu, call);
    }
    return call.head_dim == 64 ? launch_blocks<T, 64, false>(gpu, call) : launch_blocks<T, 128, false>(gpu, call);
}

} // namespace

rf_status check_hopper(const Gpu &gpu) {
    if (!is_hopper(gpu)) {
        return rf_refuse(
            "the hopper kernel needs compute capability 9.0, as an H100 or H200 has, but GPU %d (%s) has %d.%d",
            gpu.ordinal, gpu.name, gpu.properties.major, gpu.properties.minor);
    }
    /* The empty kernel of another architecture shows in its few registers. */
    cudaFuncAttributes kernel{};
    RF_CUDA_TRY(
        cudaFuncGetAttributes(&kernel, reinterpret_cast<const void *>(hopper_kernel<__nv_bfloat16, 128, false>)));
    if (kernel.numRegs < LAUNCH_REGISTERS) {
        return rf_refuse(
            "the hopper kernel needs sm_90a code, but this build lacks 90a-real in CMAKE_CUDA_ARCHITECTURES");
    }
    return RF_OK;
}

/* A tensor map's strides go forward. The drop-in's callers may have others, and the two kernels' states are alike. */
rf_status attend_hopper(Gpu &gpu, const rf_attention &call) {
    for (const rf_heads &tensor : {call.q, call.k, call.v}) {
        if (tensor.head_stride <= 0 || tensor.row_stride <= 0) return attend_mma(gpu, call);
    }
    return RF_FOR_DTYPE(&gpu, launch_best)(gpu, call);
}

} // namespace rf
