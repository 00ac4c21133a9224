/* The drop-in on a caller's GPU and stream. Attention needs no memory, stream or cuBLAS handle of its own, so no device
 * is opened: a GPU is described, and its kernel chosen, once for each type, and each call borrows a copy of that. */
#include <cstdio>
#include <map>
#include <mutex>

#include "kernels/cuda/launch.cuh"
#include "kernels/dropin/plan.h"

namespace rf {
namespace {

constexpr int TABLE_THREADS = 256;

/* A copy from the host would have to wait, or to keep pinned memory until the stream had read it. */
__global__ void table_kernel(rf_block *to, int sequences, int position, int rows, int blocks, ItemCounter *counter) {
    const int index = static_cast<int>(blockIdx.x) * TABLE_THREADS + thread_index();
    if (index == 0) *counter = {};
    if (index < sequences * blocks) to[index] = rf_nth_block({sequences, position, rows, blocks}, index);
}

rf_status write_table(Gpu &gpu, rf_block *to, const rf_sequences &all) {
    const int64_t entries = int64_t{all.sequences} * all.blocks;
    const Grid grid = {dim3(static_cast<unsigned>(rf_ceil_div(entries, TABLE_THREADS))), TABLE_THREADS, 0};
    return launch(&gpu, grid, table_kernel, to, all.sequences, all.position, all.rows, all.blocks, gpu.item_counter);
}

rf_status describe(int ordinal, Gpu &gpu) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        return rf_refuse("bf16 and fp16 need a GPU, and CUDA %d finds none: %s.", CUDART_VERSION / 1000,
                         cudaGetErrorString(error));
    }
    if (ordinal < 0 || ordinal >= count) return rf_refuse("there is no GPU %d: this process sees %d.", ordinal, count);
    gpu.ordinal = ordinal;
    RF_CUDA_TRY(cudaGetDeviceProperties(&gpu.properties, ordinal));
    if (gpu.properties.major < 8) {
        return rf_refuse("GPU %d (%s) has compute capability %d.%d, and ringfill needs 8.0 or later.", ordinal,
                         gpu.properties.name, gpu.properties.major, gpu.properties.minor);
    }
    snprintf(gpu.name, sizeof gpu.name, "%.*s", static_cast<int>(sizeof gpu.name - 1), gpu.properties.name);
    return RF_OK;
}

/* The choice waits for the stream, which one that is being captured into a graph must not. Until a call outside a
 * capture has made it, calls take mma. */
rf_status choose_kernel(Gpu &gpu, bool &chosen) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    RF_CUDA_TRY(cudaStreamIsCapturing(use(&gpu).stream(RF_COMPUTE), &capture));
    chosen = capture == cudaStreamCaptureStatusNone;
    const char *name = getenv("RINGFILL_KERNEL");
    RF_TRY(choose_attention_kernel(gpu, !chosen ? "mma" : name && *name ? name : nullptr));
    if (gpu.warning[0]) fprintf(stderr, "ringfill: %s\n", gpu.warning);
    return RF_OK;
}

rf_status borrow(const rf_flash_call &request, Gpu &gpu) {
    static std::mutex mutex;
    static std::map<std::pair<int, rf_flash_type>, Gpu> known;
    const std::lock_guard lock(mutex);
    const auto found = known.find({request.gpu, request.type});
    if (found != known.end()) {
        gpu = found->second;
        gpu.streams[RF_COMPUTE] = request.stream;
        return RF_OK;
    }

    RF_TRY(describe(request.gpu, gpu));
    gpu.dtype = request.type == RF_FLASH_BF16 ? RF_BF16 : RF_F16;
    gpu.streams[RF_COMPUTE] = request.stream;
    bool chosen = false;
    RF_TRY(choose_kernel(gpu, chosen));
    if (chosen) known[{request.gpu, request.type}] = gpu;
    return RF_OK;
}

/* The workspace has room for one entry after the tables, which is the counter's. */
rf_status queue(Gpu &gpu, const rf_flash_plan &plan) {
    static_assert(sizeof(ItemCounter) <= sizeof(rf_block));
    auto *tables = static_cast<rf_block *>(plan.request->workspace);
    gpu.item_counter = reinterpret_cast<ItemCounter *>(tables + plan.first.queries.count + plan.first.keys.count);
    RF_TRY(write_table(gpu, tables, plan.queries));
    RF_TRY(write_table(gpu, tables + plan.first.queries.count, plan.keys));
    for (int i = 0; i < plan.calls; i++) {
        const rf_attention call = rf_nth_call(&plan, i);
        RF_TRY(attend(&gpu, &call));
    }
    return RF_OK;
}

} // namespace
} // namespace rf

rf_status rf_flash_on_gpu(const rf_flash_plan *plan) {
    rf::Gpu gpu{};
    int callers = -1;
    cudaGetDevice(&callers); /* where this fails, `borrow` says why */
    rf_status status = rf::borrow(*plan->request, gpu);
    if (status == RF_OK) status = rf::queue(gpu, *plan);
    if (callers >= 0 && callers != gpu.ordinal) cudaSetDevice(callers);
    return status;
}
