/* Flash attention on wgmma and TMA, with the gate.
 *
 * A block has an SM to itself, and takes one work item after another: 128 queries of one head.
 *
 *   warps     role        registers   job
 *   0 to 7    consumers   224         two warpgroups of 64 rows: both products, the vote and the softmax
 *   8 and 9   listers     56          take the next item, and queue its tiles in batches
 *   10        K loader    56          one thread queues the item's Q, and then each step's K
 *   11        V loader    56          one thread queues the V of each step that is kept
 *
 * The queues run on from one item into the next, so its Q, K and V arrive while the consumers end the one before.
 *
 * Without a gate a step takes two tiles, which need not be neighbours. On pair i:
 *
 *   CUDA cores                             | mask, maxima, exp(i) | rescale, round
 *   tensor cores   | Q K(i)  P(i-1) V(i-1) | .................... |
 *                  '- this group's turn ---'
 *
 * Under a gate it takes one, and there are no turns. On tile i, where p is the last tile that was kept:
 *
 *   CUDA cores     mask, maxima, vote(i) |            verdict(i)           | exp(i) | rescale, round
 *   tensor cores                         | Q K(i + 1)            P(p) V(p) | ...... |
 *
 * A dropped tile ends at its verdict. A kept tile's weights stay in registers until the next one is kept, so its V
 * travels behind its softmax and all the scores in between.
 *
 * At a head dim of 128 a consumer holds out (64 registers), Q (32), two tiles of scores (64) and the weights (32, or 16
 * under a gate). The block holds 8 tiles of K, 4 of V and two batches in 207 KB of shared memory. Each slot of a queue
 * has an mbarrier that says it is filled, and one that says it is released. */
#ifndef RF_KERNELS_CUDA_ATTENTION_HOPPER_KERNEL_CUH
#define RF_KERNELS_CUDA_ATTENTION_HOPPER_KERNEL_CUH

#include "kernels/cuda/attention/hopper_consumer.cuh"
#include "kernels/cuda/attention/hopper_producers.cuh"

namespace rf {

constexpr int LAUNCH_REGISTERS = 168, CONSUMER_REGISTERS = 224, PRODUCER_REGISTERS = 56;
static_assert(2 * CONSUMER_REGISTERS + PRODUCER_REGISTERS == 3 * LAUNCH_REGISTERS);

/* Every architecture but sm_90a gets an empty kernel, which is never launched. */
template <class T, int DIM, bool GATED>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_kernel(const __grid_constant__ CUtensorMap q_map, const __grid_constant__ CUtensorMap k_map,
                  const __grid_constant__ CUtensorMap v_map, const __grid_constant__ rf_attention call,
                  const __grid_constant__ Schedule schedule) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
    auto &shared = shared_memory<HopperShared<DIM, GATED>>();
    if (thread_index() == 0) shared.init();
    __syncthreads(); /* the mbarriers are there */

    /* The shuffle tells the compiler that a warp has one role. */
    const int group = __shfl_sync(ALL_LANES, thread_index() / WARPGROUP, 0);
    if (group == CONSUMERS / WARPGROUP) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (thread_index() < KEY_LOADER)
            list_items(call, schedule, shared);
        else if (thread_index() == KEY_LOADER)
            load_keys(call, q_map, k_map, shared);
        else if (thread_index() == VALUE_LOADER)
            ValueLoader<DIM, GATED>{call, v_map, shared}.run();
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        Consumer<T, DIM, GATED>{call, shared, group}.run();
    }
#endif
}

} // namespace rf
#endif
