/* Holds the emulator's mma, ldmatrix, TMA and wgmma, and the Hopper kernel's descriptors, against CuTe's description of
 * them, so that the emulator and a kernel cannot agree on a wrong layout. */
#include <cute/arch/util.hpp>

#include "tests/emulator/ptx.h"

/* On the host, CuTe cannot turn a pointer into an address in shared memory. */
#define cast_smem_ptr_to_uint rf::shared_address

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

#include "base/random.h"
#include "kernels/cuda/attention/hopper_tiles.cuh"

extern "C" {
#include "tests/unit.h"
}

namespace {

using emulator::LANES;

void run_block(int threads, size_t shared_bytes, const std::function<void(int thread)> &body) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(1);
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    assert_int_equal(cudaStreamCreateWithPriority(&config.stream, cudaStreamNonBlocking, 0), cudaSuccess);
    assert_int_equal(emulator::launch(config, nullptr, {}, [&] { body(rf::thread_index()); }), cudaSuccess);
    assert_int_equal(cudaStreamDestroy(config.stream), cudaSuccess);
}

enum { A, B, C };

/* Small whole numbers, so that every sum is exact. */
float element(int matrix, int index) { return static_cast<float>(rf_random_bits(matrix, index) % 31) - 15; }

template <class Layout>
void gather(uint32_t *registers, rf_dtype dtype, int matrix, int lane) {
    float values[cute::size<1>(Layout{})];
    for (size_t i = 0; i < std::size(values); i++) values[i] = element(matrix, Layout{}(lane, static_cast<int>(i)));
    rf_convert(registers, dtype, values, RF_F32, std::size(values));
}

/* CuTe's layouts take a lane and a value to a place in the column-major A [m, k], B [n, k] and C [m, n]. */
template <class Instruction>
void check_mma(rf_dtype dtype, emulator::WarpOperation operation) {
    using Traits = cute::MMA_Traits<Instruction>;
    float got[LANES][4] = {};
    run_block(LANES, 0, [&](int lane) {
        uint32_t a[4];
        emulator::Mma operands = {got[lane], a, {}};
        gather<typename Traits::ALayout>(a, dtype, A, lane);
        gather<typename Traits::BLayout>(operands.b, dtype, B, lane);
        for (int i = 0; i < 4; i++) got[lane][i] = element(C, typename Traits::CLayout{}(lane, i));
        emulator::as_warp(operation, &operands);
    });
    for (int i = 0; i < 4 * LANES; i++) {
        const int place = typename Traits::CLayout{}(i / 4, i % 4);
        float expected = element(C, place);
        for (int k = 0; k < 16; k++) expected += element(A, place % 16 + 16 * k) * element(B, place / 16 + 8 * k);
        assert_true(got[i / 4][i % 4] == expected);
    }
}

/* CuTe numbers the bits that the lanes address, and says which of them each lane gets. Here an element holds its own
 * number, and the rows lie in reverse, so that the addresses matter. */
template <class Instruction>
void check_ldmatrix(emulator::WarpOperation operation) {
    using Traits = cute::Copy_Traits<Instruction>;
    constexpr int BITS = 16, ROW_BYTES = 16;
    uint32_t got[LANES][4] = {};
    run_block(LANES, size_t{LANES} * ROW_BYTES, [&](int lane) {
        emulator::LoadMatrices operands = {got[lane], static_cast<uint32_t>(LANES - 1 - lane) * ROW_BYTES};
        auto *row = reinterpret_cast<uint16_t *>(emulator::shared_at(operands.row, ROW_BYTES, ROW_BYTES));
        for (int i = 0; i < 8; i++) row[i] = typename Traits::SrcLayout{}(lane, i * BITS) / BITS;
        emulator::as_warp(operation, &operands);
    });
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < 8; i++) {
            const int expected = typename Traits::DstLayout{}(lane, i * BITS) / BITS;
            assert_int_equal(got[lane][i / 2] >> i % 2 * BITS & 0xffff, expected);
        }
    }
}

/* The tiles that the Hopper tests fetch from a tensor [rows, heads, DIM]: a short one, and then a whole one. */
constexpr int ROWS = 120, HEADS = 3, HEAD = 1, WARPGROUP = 4 * LANES;
constexpr int FIRST_ROWS[] = {7, 56}, COUNTS[] = {40, 64};

template <int DIM>
float tile_element(int key, int column) {
    const int tile = key / 64, row = key % 64 - (64 - COUNTS[tile]);
    return row >= 0 ? element(B, ((FIRST_ROWS[tile] + row) * HEADS + HEAD) * DIM + column) : 0;
}

/* Fetches a step's tiles as the kernel does, and runs `body` on them in a warpgroup. */
template <int DIM, int KEYS>
void with_tiles(rf_dtype dtype, const std::function<void(int thread, rf::Boxes<DIM, KEYS> &tiles)> &body) {
    std::vector<float> values(size_t{ROWS} * HEADS * DIM);
    for (size_t i = 0; i < values.size(); i++) values[i] = element(B, static_cast<int>(i));
    rf_heads tensor = {nullptr, ROWS, HEADS, int64_t{HEADS} * DIM, DIM};
    assert_int_equal(cudaMallocHost(&tensor.data, 2 * values.size()), cudaSuccess);
    rf_convert(tensor.data, dtype, values.data(), RF_F32, values.size());
    rf::Gpu gpu{};
    gpu.dtype = dtype;
    CUtensorMap map;
    assert_ok(rf::map_heads(gpu, tensor, DIM, map));

    struct Shared {
        char mbarrier_and_gap[3 << 10];
        rf::Boxes<DIM, KEYS> tiles;
    };
    run_block(WARPGROUP, sizeof(Shared), [&](int thread) {
        rf::Boxes<DIM, KEYS> &tiles = rf::shared_memory<Shared>().tiles;
        if (thread == 0) {
            rf::init_mbarrier(0, 1);
            rf::publish_mbarriers();
            rf::arrive_expecting(0, sizeof tiles);
            for (int i = 0; i < KEYS / 64; i++) tiles.fetch(i, map, HEAD, FIRST_ROWS[i], COUNTS[i], 0);
        }
        __syncthreads();
        while (!rf::phase_ends(0, 0)) continue;
        body(thread, tiles);
    });
    assert_int_equal(cudaFreeHost(tensor.data), cudaSuccess);
}

/* The tiles as CuTe's B [n, k] of a product: keys by columns for K, and columns by keys for V. */
template <class Element, int DIM, int KEYS, cute::GMMA::Major MAJOR>
auto as_operand(void *tiles) {
    using namespace cute;
    const auto data = make_smem_ptr(static_cast<Element *>(tiles));
    if constexpr (MAJOR == GMMA::Major::K) {
        return make_tensor(data, tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<KEYS>, Int<DIM>>{}));
    } else {
        const GMMA::Layout_MN_SW128_Atom<Element> atom;
        return make_tensor(data, tile_to_shape(atom, Shape<Int<DIM>, Int<KEYS>>{}, Step<_2, _1>{}));
    }
}

/* TMA must leave the tiles in CuTe's layout, the kernel must describe them as CuTe does, and wgmma must then multiply.
 */
template <class T, class Element, int DIM, int KEYS, cute::GMMA::Major MAJOR>
void check_wgmma(rf_dtype dtype) {
    using namespace cute;
    constexpr bool VALUES = MAJOR == GMMA::Major::MN;
    constexpr int N = size<0>(decltype(as_operand<Element, DIM, KEYS, MAJOR>(nullptr).layout()){});
    constexpr int STEPS = KEYS * DIM / N / 16;
    using Traits = MMA_Traits<
        decltype(GMMA::rs_op_selector<Element, Element, float, Shape<_64, Int<N>, _16>, GMMA::Major::K, MAJOR>())>;
    const auto b = [](int n, int k) { return VALUES ? tile_element<DIM>(k, n) : tile_element<DIM>(n, k); };

    int misplaced = 0, misdescribed = 0, wrong = 0;
    with_tiles<DIM, KEYS>(dtype, [&](int thread, rf::Boxes<DIM, KEYS> &tiles) {
        const auto operand = as_operand<Element, DIM, KEYS, MAJOR>(&tiles);
        for (int i = thread; i < KEYS * DIM; i += WARPGROUP)
            misplaced += float{operand(i % N, i / N)} != b(i % N, i / N);

        uint32_t a[STEPS][4];
        float d[N / 8][4];
        for (int step = 0; step < STEPS; step++) gather<typename Traits::ALayout>(a[step], dtype, C + step, thread);
        rf::fence_products();
        for (int step = 0; step < STEPS; step++) {
            const uint64_t ours = VALUES ? rf::describe_values(tiles, step) : rf::describe_keys(tiles, step);
            const auto slice = local_tile(operand, Shape<Int<N>, _16>{}, make_coord(0, step));
            const uint64_t unused = VALUES && DIM == 64 ? uint64_t{0x3fff} << 16 : 0; /* there is no second box */
            misdescribed += (ours | unused) != (GMMA::make_gmma_desc<MAJOR>(slice).desc_ | unused);
            rf::wgmma<T, VALUES>(d, a[step], ours, step > 0);
        }
        rf::commit_products();
        rf::wait_products();

        for (int i = 0; i < N / 2; i++) {
            const int place = typename Traits::CLayout{}(thread, i);
            float expected = 0;
            for (int k = 0; k < 16 * STEPS; k++) {
                expected += element(C + k / 16, place % 64 + 64 * (k % 16)) * b(place / 64, k);
            }
            wrong += d[i / 4][i % 4] != expected;
        }
    });
    assert_int_equal(misplaced, 0);
    assert_int_equal(misdescribed, 0);
    assert_int_equal(wrong, 0);
}

template <int KEYS>
void tma_and_wgmma_agree_with_cute(void **) {
    using cute::GMMA::Major;
    check_wgmma<__nv_bfloat16, cute::bfloat16_t, 128, KEYS, Major::K>(RF_BF16);
    check_wgmma<__nv_bfloat16, cute::bfloat16_t, 128, KEYS, Major::MN>(RF_BF16);
    check_wgmma<__half, cute::half_t, 64, KEYS, Major::K>(RF_F16);
    check_wgmma<__half, cute::half_t, 64, KEYS, Major::MN>(RF_F16);
}

void mma_agrees_with_cute(void **) {
    check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(RF_BF16, emulator::mma_bf16);
    check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(RF_F16, emulator::mma_fp16);
}

void ldmatrix_agrees_with_cute(void **) {
    check_ldmatrix<cute::SM75_U32x4_LDSM_N>(emulator::load_matrices);
    check_ldmatrix<cute::SM75_U16x8_LDSM_T>(emulator::load_matrices_transposed);
}

} // namespace

int main() {
    setenv("RINGFILL_EMULATOR_ARCH", "90", 1);
    const CMUnitTest layouts[] = {cmocka_unit_test(mma_agrees_with_cute), cmocka_unit_test(ldmatrix_agrees_with_cute),
                                  cmocka_unit_test(tma_and_wgmma_agree_with_cute<64>),
                                  cmocka_unit_test(tma_and_wgmma_agree_with_cute<128>)};
    return cmocka_run_group_tests(layouts, nullptr, nullptr);
}
