/* Hopper's barriers in shared memory, named by their addresses. */
#ifndef RF_TESTS_EMULATOR_MBARRIERS_H
#define RF_TESTS_EMULATOR_MBARRIERS_H

#include <cstdint>

namespace emulator {

/* As in kernels/cuda/ptx_sm90.cuh. */
void init_mbarrier(uint32_t mbarrier, int arrivals);
void publish_mbarriers();
void arrive(uint32_t mbarrier);
void arrive_expecting(uint32_t mbarrier, int bytes);
bool phase_ends(uint32_t mbarrier, uint32_t parity);

/* One phase of one mbarrier, counted from 0. */
struct Phase {
    uint32_t mbarrier, number;
};

/* For the copy engine: the phase that a copy belongs to as it starts, and its bytes once they have come. */
Phase current_phase(uint32_t mbarrier);
void complete_bytes(Phase phase, int bytes);

/* Whether a wait of the running warp has seen the phase end. */
bool warp_has_seen(Phase phase);

void retire_mbarriers();

} // namespace emulator
#endif
