/* Descriptors and fragments are as the PTX manual has them; test_layouts.cpp holds them against CuTe. */
#include "tests/emulator/wgmma.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "base/random.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/threads.h"
#include "tests/emulator/tma.h"
#include "tests/emulator/warp.h"

namespace emulator {
namespace {

constexpr int DEPTH = 16, MOST_COLUMNS = 128;

/* Registers that products in flight write, and what the wait will put in them. */
struct Accumulator {
    float *of_lane[LANES];
    int columns;
    float at[16][MOST_COLUMNS];

    float &element(int lane, int i) { return at[lane / 4 + 8 * (i / 2 % 2)][8 * (i / 4) + 2 * (lane % 4) + i % 2]; }
};

/* Registers that one reads, and what they held at its start. */
struct Operand {
    const uint32_t *registers;
    uint32_t held[4];
};

/* The products between two commits. */
struct Group {
    std::vector<Accumulator> accumulators;
    std::vector<Operand> operands;
    std::vector<uint32_t> atoms;
};

struct Warp {
    bool fenced;
    uint64_t history; /* a hash of its products */
    Group open;
    std::deque<Group> committed;
};

Warp warps[MOST_WARPS];

Accumulator &take_accumulator(Warp &warp, void *const *lanes) {
    const Wgmma &first = of<Wgmma>(lanes, 0);
    for (const Group &group : warp.committed) {
        for (const Accumulator &taken : group.accumulators) {
            if (taken.of_lane[0] == first.d) fault("two groups of wgmma in flight on one D are not emulated");
        }
    }
    for (Accumulator &taken : warp.open.accumulators) {
        if (taken.of_lane[0] == first.d && taken.columns == first.columns) return taken;
    }
    Accumulator &fresh = warp.open.accumulators.emplace_back();
    fresh.columns = first.columns;
    for (int lane = 0; lane < LANES; lane++) {
        fresh.of_lane[lane] = of<Wgmma>(lanes, lane).d;
        for (int i = 0; i < fresh.columns / 2; i++) fresh.element(lane, i) = fresh.of_lane[lane][i];
        memset(fresh.of_lane[lane], POISON, sizeof(float) * (fresh.columns / 2));
    }
    return fresh;
}

/* A chunk of 8 elements runs along k, or if B is transposed along n. */
void read_b(Warp &warp, const Wgmma &product, float (&b)[DEPTH][MOST_COLUMNS]) {
    constexpr uint64_t FIELDS = 0x3fff3fff3fff, SWIZZLE_128 = uint64_t{1} << 62;
    if ((product.b & ~FIELDS) != SWIZZLE_128) fault("only descriptors with the 128-byte swizzle are emulated");
    const auto field = [&](int bit) { return static_cast<uint32_t>(product.b >> bit & 0x3fff) * 16; };
    const uint32_t start = field(0), leading = field(16), stride = field(32);
    const bool transposed = product.transposed;
    if (start % ATOM_BYTES > (transposed ? 0 : ROW_BYTES - 2 * DEPTH)) fault("a descriptor starts inside an atom");

    const float *value = all_values(product.dtype);
    for (int n = 0; n < product.columns; n += transposed ? 8 : 1) {
        for (int k = 0; k < DEPTH; k += transposed ? 1 : 8) {
            const int row = transposed ? k : n, column = transposed ? n : k;
            const uint32_t address =
                start + row / 8 * stride + row % 8 * ROW_BYTES + column / 64 * leading + column % 64 * 2;
            if (row % 8 == 0 && column % 64 == 0) {
                start_reading(warp.open.atoms.emplace_back(address / ATOM_BYTES * ATOM_BYTES));
            }
            uint16_t chunk[8];
            memcpy(chunk, shared_at(swizzled(address), sizeof chunk, sizeof chunk), sizeof chunk);
            for (int i = 0; i < 8; i++) (transposed ? b[k][n + i] : b[k + i][n]) = value[chunk[i]];
        }
    }
}

void start(void *const *lanes) {
    Warp &warp = warps[this_warp()];
    const Wgmma &product = of<Wgmma>(lanes, 0);
    if (!warp.fenced) fault("warp %d opens a group of wgmma without a fence", this_warp());
    warp.history = rf_random_bits(warp.history, product.b);

    float a[16][DEPTH], b[DEPTH][MOST_COLUMNS];
    for (int lane = 0; lane < LANES; lane++) {
        const Wgmma &mine = of<Wgmma>(lanes, lane);
        if (mine.b != product.b || mine.accumulate != product.accumulate) fault("the lanes of a wgmma disagree");
        unpack_a(a, lane, mine.a, all_values(product.dtype));
        warp.open.operands.push_back({mine.a, {mine.a[0], mine.a[1], mine.a[2], mine.a[3]}});
    }
    read_b(warp, product, b);

    Accumulator &d = take_accumulator(warp, lanes);
    if (!product.accumulate) memset(d.at, 0, sizeof d.at);
    if (is_lost(Operation::wgmma)) return;
    for (int row = 0; row < 16; row++) {
        for (int first = 0; first < product.columns; first += 32) {
            Four sums[8], of_b;
            memcpy(sums, &d.at[row][first], sizeof sums);
            for (int k = 0; k < DEPTH; k++) {
                for (int i = 0; i < 8; i++) {
                    memcpy(&of_b, &b[k][first + 4 * i], sizeof of_b);
                    sums[i] += a[row][k] * of_b;
                }
            }
            memcpy(&d.at[row][first], sums, sizeof sums);
        }
    }
}

void finish(Group &group) {
    for (const Operand &operand : group.operands) {
        if (memcmp(operand.registers, operand.held, sizeof operand.held) != 0) fault("A changed under a wgmma");
    }
    for (Accumulator &d : group.accumulators) {
        for (int lane = 0; lane < LANES; lane++) {
            for (int i = 0; i < d.columns / 2; i++) {
                if (!std::isnan(d.of_lane[lane][i])) fault("D changed under a wgmma");
                d.of_lane[lane][i] = d.element(lane, i);
            }
        }
    }
    for (const uint32_t atom : group.atoms) stop_reading(atom);
}

void commit(void *const *) {
    Warp &warp = warps[this_warp()];
    warp.committed.push_back(std::exchange(warp.open, {}));
    warp.fenced = false;
}

void wait(void *const *lanes) {
    Warp &warp = warps[this_warp()];
    if (!warp.open.accumulators.empty()) fault("warp %d waits for a wgmma that it has not committed", this_warp());
    while (static_cast<int>(warp.committed.size()) > of<int>(lanes, 0)) {
        finish(warp.committed.front());
        warp.committed.pop_front();
    }
    warp.fenced = false;
}

} // namespace

void fence_products() {
    as_warp([](void *const *) { warps[this_warp()].fenced = true; }, nullptr);
}

std::function<void(const Wgmma &product)> on_product;

void start_product(Wgmma operands) {
    if (on_product) on_product(operands);
    as_warp(start, &operands);
}

void commit_products() { as_warp(commit, nullptr); }

/* The other warps run first, so that one which has been told too early that B is free overwrites it. */
void wait_products(int pending) {
    give_way();
    as_warp(wait, &pending);
}

void retire_products() {
    for (int warp = 0; warp < MOST_WARPS; warp++) {
        if (!warps[warp].open.accumulators.empty() || !warps[warp].committed.empty())
            fault("warp %d ended with a wgmma in flight", warp);
        if (warps[warp].history != warps[warp & ~3].history) fault("warp %d's wgmma were not its warpgroup's", warp);
    }
    for (Warp &warp : warps) warp.history = 0;
}

} // namespace emulator
