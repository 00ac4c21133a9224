/* The choice of an attention kernel, and the checks of a call that both share. */
#include <cstdio>
#include <cstring>

#include "kernels/cuda/gpu.h"

namespace rf {
namespace {

constexpr int64_t MOST_ITEMS = 1 << 30;

/* Kernels copy 16 bytes at a time, and multiply a row by its stride in bytes as 32 by 32 bits. */
bool addressable(const rf_heads &heads) {
    return reinterpret_cast<uintptr_t>(heads.data) % 16 == 0 && heads.head_stride % 8 == 0 &&
           heads.row_stride % 8 == 0 && heads.row_stride >= 0 && heads.row_stride <= INT32_MAX;
}

rf_status check(const rf_attention &call) {
    if (call.head_dim != 64 && call.head_dim != 128) {
        return rf_refuse("attention has no kernel for a head dim of %d, only for 64 and 128.", call.head_dim);
    }
    if (call.k.heads < 1 || call.q.heads < 1 || call.q.heads % call.k.heads != 0) {
        return rf_refuse("%d query heads cannot share %d KV heads evenly.", call.q.heads, call.k.heads);
    }
    if (int64_t{call.queries.count} * call.q.heads > MOST_ITEMS) {
        return rf_refuse("%d query blocks of %d heads are too many for one call.", call.queries.count, call.q.heads);
    }
    if (!addressable(call.q) || !addressable(call.k) || !addressable(call.v) || !addressable(call.out)) {
        return rf_refuse(
            "on a GPU, the addresses and strides of q, k, v and out must be multiples of 16 bytes, and "
            "rows less than 4 GiB apart.");
    }
    return RF_OK;
}

} // namespace

rf_status choose_attention_kernel(Gpu &gpu, const char *name) {
    gpu.kernel = "mma";
    gpu.attention_kernel = attend_mma;
    if (name ? strcmp(name, "mma") == 0 : !is_hopper(gpu)) return RF_OK;
    if (name && strcmp(name, "hopper") != 0) {
        return rf_refuse("there is no attention kernel '%s' for a GPU. Choose from: mma, hopper.", name);
    }

    const rf_status runs = check_hopper(gpu);
    bool passed = false;
    if (runs == RF_OK) RF_TRY(try_hopper(gpu, passed));
    if (passed) {
        gpu.kernel = "hopper";
        gpu.attention_kernel = attend_hopper;
    } else if (name) {
        rf_set_error("%s. Use --kernel mma.", rf_last_error());
        return runs == RF_OK ? RF_FAILED : runs;
    } else {
        snprintf(gpu.warning, sizeof gpu.warning, "%s. Attention uses the slower mma kernel.", rf_last_error());
    }
    return RF_OK;
}

rf_status attend(rf_device *device, const rf_attention *call) {
    if (call->queries.count == 0) return RF_OK;
    RF_TRY(check(*call));
    Gpu &gpu = use(device);
    return gpu.attention_kernel(gpu, *call);
}

} // namespace rf
