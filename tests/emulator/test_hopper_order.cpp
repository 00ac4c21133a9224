/* What makes the Hopper kernel fast, as the emulator's order of events shows it. */
#include <cstdio>
#include <map>
#include <vector>

#include "kernels/device.h"
#include "tests/emulator/threads.h"
#include "tests/emulator/tma.h"
#include "tests/emulator/wgmma.h"

extern "C" {
#include "tests/kernels/scene.h"
}

namespace {

constexpr int DIM = 128, CONSUMER_WARPS = 8, WARPGROUP = 128;

bool starts_scores(const emulator::Wgmma &product) { return !product.accumulate; }

/* The last of so many whole blocks attends to them all. */
rf_attention last_block_of(int blocks, int heads) {
    const int end = blocks * RF_BLOCK_ROWS;
    return make_call({DIM, heads, 1, blocks_between(end - RF_BLOCK_ROWS, end), blocks_between(0, end), false});
}

template <class Value>
const Value *twin_of(const std::vector<Value> &values) {
    return static_cast<const Value *>(twin_copy_of(values.data(), values.size() * sizeof(Value)));
}

/* One warpgroup is frozen just after its vote on a tile, before it starts anything else. The other must drop that tile,
 * finish the next one's scores, vote on them and start a third's. If it needs more of the frozen one, both hang. */
void a_dropped_tile_needs_only_the_other_warpgroups_vote(void **) {
    rf_attention call = last_block_of(5, 1);
    call.gate = {twin_of<float>({INFINITY}), 1, 0, 0};
    const outcome expected = expect(&call);
    for (int trial = 0; trial < 12; trial++) {
        const int frozen = trial % 2, tile = 2 + trial / 2;
        int scored[CONSUMER_WARPS] = {}, froze = 0;
        uint32_t warps_behind = 4;
        emulator::on_product = [&](const emulator::Wgmma &product) {
            if (!starts_scores(product) || emulator::this_lane() != 0) return;
            const int group = emulator::this_warp() / 4, next = scored[emulator::this_warp()]++;
            if (group != frozen && next == tile + 2) warps_behind--;
            if (group != frozen || next != tile + 1) return;
            froze++;
            while (warps_behind > 0)
                emulator::wait_while({&warps_behind, UINT32_MAX, warps_behind, "group", 1 - frozen});
        };
        run_call(&call);
        assert_int_equal(froze, 4);
        assert_output(&call, &expected);
    }
}

/* How many times the first thread starts the scores of so many keys. */
std::map<int, int> steps_by_keys(const rf_attention &call) {
    std::map<int, int> steps;
    emulator::on_product = [&](const emulator::Wgmma &product) {
        if (starts_scores(product) && emulator::thread_id.x == 0) steps[product.columns]++;
    };
    const outcome expected = expect(&call);
    run_call(&call);
    assert_output(&call, &expected);
    return steps;
}

void dense_and_listed_tiles_go_128_keys_a_step(void **) {
    rf_attention call = last_block_of(6, 1);
    assert_true(steps_by_keys(call) == (std::map<int, int>{{128, 6}}));
    call.list = {twin_of<uint32_t>({0x2a9}),
                 1}; /* five tiles, of which no two are neighbours, and the diagonal's two */
    assert_true(steps_by_keys(call) == (std::map<int, int>{{128, 4}}));
}

/* When a block first asks for an item's Q, K and V, the output of its last item is still to be written. */
void first_loads_overlap_the_last_items_stores(void **) {
    enum { HEADS = 6 };
    for (const bool gated : {false, true}) {
        rf_attention call = make_call({DIM, HEADS, HEADS, blocks_between(384, 512), blocks_between(0, 512), false});
        if (gated) call.gate = {twin_of(std::vector<float>(HEADS, -100)), 1, 0, 0};
        std::map<std::pair<unsigned, const void *>, int> last_head; /* by block and tensor */
        std::map<const void *, int> overlapped;
        emulator::on_copy = [&](const void *tensor, int, int head) {
            int &last = last_head.try_emplace({emulator::block_id.x, tensor}, head).first->second;
            if (last == head) return;
            int written = 0;
            for (int row = 0; row < RF_BLOCK_ROWS; row++) {
                written += !std::isnan(get(tensor_on_device(head_at(call.out, row, last, DIM)), 0, 0));
            }
            overlapped[tensor] += written < RF_BLOCK_ROWS;
            last = head;
        };
        run_call(&call);
        for (const rf_heads &tensor : {call.q, call.k, call.v}) {
            assert_int_equal(overlapped[on_device(tensor.data)], HEADS - 2); /* all but each SM's first item */
        }
    }
}

/* The list leaves work for two heads of twelve. The other items get no block, no load and no product. */
void items_with_nothing_to_do_cost_no_block(void **) {
    enum { HEADS = 12 };
    rf_attention call = last_block_of(2, HEADS);
    std::vector<uint32_t> list(HEADS);
    list[3] = list[9] = 3;
    call.list = {twin_of(list), 1};
    call.state = blank_state(&call);
    call.out.data = nullptr;
    call.lse = nullptr;
    call.span = RF_DIAGONAL;
    run_call(&call);

    std::map<int, int> loads_of_q;
    int steps = 0;
    emulator::on_copy = [&](const void *tensor, int, int head) {
        if (tensor == on_device(call.q.data)) loads_of_q[head] = 1;
    };
    emulator::on_product = [&](const emulator::Wgmma &product) { steps += starts_scores(product); };
    call.span = RF_BELOW_DIAGONAL;
    call.resume = true;
    run_call(&call);
    assert_int_equal(emulator::grid_size.x, 2);
    assert_true(loads_of_q == (std::map<int, int>{{3, 1}, {9, 1}}));
    assert_int_equal(steps, 2 * 2 * WARPGROUP);
}

/* Of the two SMs, one keeps turning over blocks of one item, so that NCCL's kernels find room. */
void beside_transfers_some_blocks_take_one_item(void **) {
    enum { HEADS = 12 };
    rf_attention call = last_block_of(1, HEADS);
    call.beside_transfers = true;
    std::map<unsigned, int> items;
    emulator::on_product = [&](const emulator::Wgmma &product) {
        if (starts_scores(product) && emulator::thread_id.x == 0) items[emulator::block_id.x]++;
    };
    const outcome expected = expect(&call);
    run_call(&call);
    assert_output(&call, &expected);
    assert_int_equal(emulator::grid_size.x, 1 + HEADS / 2);
    for (const auto &[block, count] : items) assert_int_equal(count, block == 0 ? HEADS / 2 : 1);
}

int stop_watching(void **state) {
    emulator::on_product = nullptr;
    emulator::on_copy = nullptr;
    return release_memory(state);
}

} // namespace

/* The blocks run from last to first, so those of one item find theirs before a persistent one has taken all. */
int main() {
    setenv("RINGFILL_EMULATOR_ARCH", "90", 1);
    setenv("RINGFILL_EMULATOR_SMS", "2", 1);
    setenv("RINGFILL_EMULATOR_ORDER", "transfer", 1);
    if (rf_cuda_open(0, RF_BF16, "hopper", &device) != RF_OK) {
        fprintf(stderr, "%s\n", rf_last_error());
        return 1;
    }
    const CMUnitTest order[] = {
        cmocka_unit_test_teardown(a_dropped_tile_needs_only_the_other_warpgroups_vote, stop_watching),
        cmocka_unit_test_teardown(dense_and_listed_tiles_go_128_keys_a_step, stop_watching),
        cmocka_unit_test_teardown(first_loads_overlap_the_last_items_stores, stop_watching),
        cmocka_unit_test_teardown(items_with_nothing_to_do_cost_no_block, stop_watching),
        cmocka_unit_test_teardown(beside_transfers_some_blocks_take_one_item, stop_watching),
    };
    const int failures = cmocka_run_group_tests(order, nullptr, nullptr);
    device->ops->close(device);
    return failures;
}
