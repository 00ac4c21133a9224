#include "tests/emulator/mbarriers.h"

#include <map>

#include "tests/emulator/settings.h"
#include "tests/emulator/threads.h"

namespace emulator {
namespace {

constexpr int MOST_COUNT = (1 << 20) - 1; /* of arrivals and of bytes */

struct Mbarrier {
    int arrivals, missing_arrivals, missing_bytes;
    bool published;
    uint32_t phase;
    uint32_t seen, seen_by[MOST_WARPS]; /* how many phases had ended at the latest wait */
};

std::map<uint32_t, Mbarrier> mbarriers;

Mbarrier &find(uint32_t address) {
    const auto found = mbarriers.find(address);
    if (found == mbarriers.end()) fault("the mbarrier at %u is not initialized", address);
    return found->second;
}

void settle(Mbarrier &state) {
    if (state.missing_arrivals > 0 || state.missing_bytes != 0) return;
    state.missing_arrivals = state.arrivals;
    state.phase++;
}

} // namespace

void init_mbarrier(uint32_t mbarrier, int arrivals) {
    shared_at(mbarrier, sizeof(uint64_t), sizeof(uint64_t));
    if (arrivals < 1 || arrivals > MOST_COUNT) fault("an mbarrier cannot count %d arrivals", arrivals);
    if (!mbarriers.insert({mbarrier, {arrivals, arrivals, 0, false, 0, 0, {}}}).second) {
        fault("the mbarrier at %u is initialized twice", mbarrier);
    }
}

void publish_mbarriers() {
    for (auto &[address, state] : mbarriers) state.published = true;
}

void arrive(uint32_t mbarrier) {
    if (!is_lost(Operation::arrival)) arrive_expecting(mbarrier, 0);
}

void arrive_expecting(uint32_t mbarrier, int bytes) {
    Mbarrier &state = find(mbarrier);
    if (state.missing_arrivals == 0) fault("the mbarrier at %u has one arrival too many", mbarrier);
    if (state.seen != state.phase) fault("nobody waited for the last phase of the mbarrier at %u", mbarrier);
    state.missing_arrivals--;
    state.missing_bytes += bytes;
    if (state.missing_bytes > MOST_COUNT) fault("an mbarrier cannot count %d bytes", state.missing_bytes);
    settle(state);
}

/* As on a GPU, a waiter sees only the parity. One that is two phases late hangs. */
bool phase_ends(uint32_t mbarrier, uint32_t parity) {
    Mbarrier &state = find(mbarrier);
    if (parity > 1) fault("%u is no parity", parity);
    wait_while({&state.phase, 1, parity, "the mbarrier at", static_cast<int>(mbarrier), ticks + 1});
    if (state.phase % 2 == parity) return false;
    state.seen = state.seen_by[this_warp()] = state.phase;
    return true;
}

Phase current_phase(uint32_t mbarrier) {
    const Mbarrier &state = find(mbarrier);
    if (!state.published) fault("no fence has shown the mbarrier at %u to the copy engine", mbarrier);
    return {mbarrier, state.phase};
}

void complete_bytes(Phase phase, int bytes) {
    Mbarrier &state = find(phase.mbarrier);
    if (state.phase != phase.number) fault("a phase of the mbarrier at %u ended before its copy", phase.mbarrier);
    state.missing_bytes -= bytes;
    settle(state);
}

bool warp_has_seen(Phase phase) { return find(phase.mbarrier).seen_by[this_warp()] > phase.number; }

void retire_mbarriers() { mbarriers.clear(); }

} // namespace emulator
