/* What only a GPU's kernels have: visits in several batches, grids of several sweeps, and tensors that TMA cannot map.
 */
#include "tests/emulator/test_visits.h"

#include "tests/kernels/scene.h"

/* Blocks of three keys that straddle the two tiles of their cells, in a shuffled order. `count` is a prime. */
static rf_block *small_blocks(int count) {
    rf_block *blocks = host_memory((size_t)count * sizeof *blocks);
    for (int i = 0; i < count; i++) blocks[i] = (rf_block){0, i * 37 % count * RF_BLOCK_ROWS + 62, 3, 3 * i, 0};
    return blocks;
}

/* The number nearest to `near` that lies well between all scores. */
static float clear_of_scores(float near, rf_tile_scores scores) {
    for (int i = 0; i < scores.tiles; i++)
        if (fabsf(scores.at[i] - near) < 2e-4F) near += 4e-4F, i = -1;
    return near;
}

static void a_visit_longer_than_its_list(void **unused) {
    (void)unused;
    enum { COUNT = 293 };
    const rf_block_table queries = BLOCKS({0, (COUNT - 1) * RF_BLOCK_ROWS + 60, 20, 0, 0});
    for (int dim = 64; dim <= 128; dim *= 2) {
        rf_attention call = make_call((scene){dim, 1, 1, queries, {small_blocks(COUNT), COUNT}, false});
        const outcome dense = expect(&call);
        run_call(&call);
        assert_output(&call, &dense);

        const float threshold = clear_of_scores(2, dense.scores);
        call.gate = (rf_gate){twin_copy_of(&threshold, sizeof threshold), 1, 40, 0};
        const outcome expected = expect(&call);
        assert_int_equal(expected.counts.scored, 2 * COUNT);
        assert_in_range(expected.counts.kept, COUNT / 2, 3 * COUNT / 2);
        assert_attends(&call, &expected, 0);
    }
}

/* The table's length makes K and V seem too large for L2, though all but two of its blocks are another sequence's. */
static void heads_in_several_sweeps(void **unused) {
    (void)unused;
    enum { COUNT = 401 };
    rf_block *keys = small_blocks(COUNT);
    for (int i = 0; i < COUNT; i++) keys[i].sequence = keys[i].position >= 2 * RF_BLOCK_ROWS;
    const rf_block_table queries = BLOCKS({0, 60, 20, 0, 0}, {0, 188, 20, 20, 0});
    const rf_attention call = make_call((scene){64, 8, 4, queries, {keys, COUNT}, false});
    const outcome expected = expect(&call);
    assert_attends(&call, &expected, 0);
}

/* Full tiles, enough to go twice round every buffer. Nobody asks for their scores, so only the gate needs a vote. */
static void a_long_visit_without_scores(void **unused) {
    (void)unused;
    enum { END = 11 * RF_BLOCK_ROWS };
    for (int dim = 64; dim <= 128; dim *= 2) {
        const rf_block_table queries = blocks_between(END - RF_BLOCK_ROWS, END);
        rf_attention call = make_call((scene){dim, 1, 1, queries, blocks_between(0, END), false});
        const outcome dense = expect(&call);
        run_call(&call);
        assert_output(&call, &dense);

        const float threshold = clear_of_scores(3.9F, dense.scores);
        call.gate = (rf_gate){twin_copy_of(&threshold, sizeof threshold), 1, 1, 0};
        const outcome gated = expect(&call);
        assert_in_range(gated.counts.kept, 6, gated.counts.scored - 3);
        run_call(&call);
        assert_output(&call, &gated);
    }
}

/* The heads lie backwards in q. */
static void strides_that_do_not_go_forward(void **unused) {
    (void)unused;
    const rf_block_table all = blocks_between(0, 70);
    rf_attention call = make_call((scene){64, 2, 1, all, all, false});
    call.q.data = head_at(call.q, 0, 1, 0).data;
    call.q.head_stride *= -1;
    const outcome expected = expect(&call);
    run_call(&call);
    assert_output(&call, &expected);
}

int test_visits(rf_status (*open)(rf_device **)) {
    if (open(&device) != RF_OK) return 1;
    const struct CMUnitTest visits[] = {
        device_test(a_visit_longer_than_its_list),
        device_test(a_long_visit_without_scores),
        device_test(heads_in_several_sweeps),
        device_test(strides_that_do_not_go_forward),
    };
    const int failures = cmocka_run_group_tests(visits, NULL, NULL);
    device->ops->close(device);
    return failures;
}
