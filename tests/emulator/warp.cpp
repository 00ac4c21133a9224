/* The fragments are laid out as the PTX manual has them; test_layouts.cpp holds them against CuTe. */
#include "tests/emulator/warp.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "base/dtype.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/threads.h"

namespace emulator {
namespace {

/* A bank conflict only costs time on a GPU. It is a fault here because nothing else would show it. */
template <bool TRANSPOSED>
void load_four(void *const *lanes) {
    for (int m = 0; m < 4; m++) {
        uint16_t matrix[8][8];
        uint32_t in_banks[8] = {}; /* the address that each group of banks serves, plus one */
        for (int row = 0; row < 8; row++) {
            const uint32_t address = of<LoadMatrices>(lanes, 8 * m + row).row;
            memcpy(matrix[row], shared_at(address, sizeof matrix[row], sizeof matrix[row]), sizeof matrix[row]);
            uint32_t &served = in_banks[address / 16 % 8];
            if (served != 0 && served != address + 1) fault("the rows of an ldmatrix conflict in their banks");
            served = address + 1;
        }
        for (int lane = 0; lane < LANES; lane++) {
            const int g = lane / 4, t = 2 * (lane % 4);
            const uint32_t low = TRANSPOSED ? matrix[t][g] : matrix[g][t];
            const uint32_t high = TRANSPOSED ? matrix[t + 1][g] : matrix[g][t + 1];
            of<LoadMatrices>(lanes, lane).to[m] = low | high << 16;
        }
    }
}

std::vector<float> list_values(rf_dtype dtype) {
    std::vector<uint16_t> bits(size_t{1} << 16);
    std::iota(bits.begin(), bits.end(), 0);
    std::vector<float> values(bits.size());
    rf_convert(values.data(), RF_F32, bits.data(), dtype, bits.size());
    return values;
}

template <rf_dtype DTYPE>
void multiply(void *const *lanes) {
    if (is_lost(Operation::mma)) return;
    const float *value = all_values(DTYPE);
    float a[16][16], b[16][8], c[16][8];
    for (int lane = 0; lane < LANES; lane++) {
        const Mma &mine = of<Mma>(lanes, lane);
        const int g = lane / 4, t = 2 * (lane % 4);
        unpack_a(a, lane, mine.a, value);
        for (int half = 0; half < 2; half++) {
            for (int r = 0; r < 2; r++) b[t + half + 8 * r][g] = value[mine.b[r] >> 16 * half & 0xffff];
        }
    }
    for (int row = 0; row < 16; row++) {
        Four sums[2] = {}, of_b[2];
        for (int k = 0; k < 16; k++) {
            memcpy(of_b, b[k], sizeof of_b);
            sums[0] += a[row][k] * of_b[0];
            sums[1] += a[row][k] * of_b[1];
        }
        memcpy(c[row], sums, sizeof sums);
    }
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < 4; i++) of<Mma>(lanes, lane).c[i] += c[lane / 4 + 8 * (i / 2)][2 * (lane % 4) + i % 2];
    }
}

} // namespace

const float *all_values(rf_dtype dtype) {
    static const std::vector<float> bf16 = list_values(RF_BF16), fp16 = list_values(RF_F16);
    return (dtype == RF_BF16 ? bf16 : fp16).data();
}

void broadcast(void *const *lanes) {
    for (int lane = 0; lane < LANES; lane++) {
        Broadcast &mine = of<Broadcast>(lanes, lane);
        mine.result = of<Broadcast>(lanes, mine.from % LANES).value;
    }
}

void shuffle_xor(void *const *lanes) {
    for (int lane = 0; lane < LANES; lane++) {
        Shuffle &mine = of<Shuffle>(lanes, lane);
        mine.result = of<Shuffle>(lanes, (lane ^ mine.lane_mask) % LANES).value;
    }
}

void ballot(void *const *lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < LANES; lane++) votes |= uint32_t{of<Ballot>(lanes, lane).vote} << lane;
    for (int lane = 0; lane < LANES; lane++) of<Ballot>(lanes, lane).result = votes;
}

void load_matrices(void *const *lanes) { load_four<false>(lanes); }
void load_matrices_transposed(void *const *lanes) { load_four<true>(lanes); }
void mma_bf16(void *const *lanes) { multiply<RF_BF16>(lanes); }
void mma_fp16(void *const *lanes) { multiply<RF_F16>(lanes); }

} // namespace emulator
