/* Dense attention: masks, layouts and the running state. */
#include "base/random.h"
#include "tests/kernels/scene.h"

static void assert_attends_whole(const rf_attention *call) {
    const outcome expected = expect(call);
    assert_attends(call, &expected, 0);
}

static void attention_of_any_length(void **unused) {
    (void)unused;
    static const int lengths[] = {1, 7, 64, 65, 129, 300};
    for (int dim = 64; dim <= 128; dim *= 2) {
        for (size_t i = 0; i < RF_COUNT(lengths); i++) {
            const rf_block_table all = blocks_between(0, lengths[i]);
            const rf_attention call = make_call((scene){dim, 1, 1, all, all, false});
            assert_attends_whole(&call);
        }
    }
}

static void attention_counts_causal_tiles(void **unused) {
    (void)unused;
    const rf_block_table all = blocks_between(0, 257);
    const rf_attention call = make_call((scene){64, 2, 1, all, all, false});
    const outcome expected = expect(&call);
    assert_int_equal(expected.counts.scored, 2 * (2 + 4 + 5));
    assert_attends(&call, &expected, 0);
}

/* Equal scores make each output the plain mean of the values that it sees, which needs no reference. */
static void attention_with_equal_scores_is_a_mean(void **unused) {
    (void)unused;
    enum { TOKENS = 200, WINDOW = 150 };
    const rf_block_table all = blocks_between(0, TOKENS);
    rf_attention call = make_call((scene){64, 1, 1, all, all, false});
    call.window = WINDOW;
    for (int row = 0; row < TOKENS; row++) {
        for (int c = 0; c < 64; c++) put(head_at(call.q, row, 0, 64), 0, c, 0);
        put(head_at(call.v, row, 0, 64), 0, 5, row);
    }
    run_call(&call);
    for (int row = 0; row < TOKENS; row++) {
        const double seen = fmin(row + 1, WINDOW), mean = row - (seen - 1) / 2;
        assert_near(get(head_at(call.out, row, 0, 64), 0, 5), mean, tolerance(device->dtype, mean));
        assert_near(call.lse[row], log(seen), 1e-5);
    }
}

static void attention_of_28_heads_on_4(void **unused) {
    (void)unused;
    const rf_attention call = make_call((scene){64, 28, 4, blocks_between(50, 60), blocks_between(0, 60), false});
    assert_attends_whole(&call);
}

static void attention_uses_global_positions(void **unused) {
    (void)unused;
    const rf_block_table queries = BLOCKS({0, 0, 128, 0, 0}, {0, 896, 40, 128, 0}, {0, 131040, 32, 168, 0});
    const rf_block_table keys = BLOCKS({0, 896, 40, 0, 0}, {0, 0, 128, 40, 0}, {0, 131008, 64, 300, 0},
                                       {0, 768, 128, 170, 0}, {0, 131072, 9, 370, 0});
    const rf_attention call = make_call((scene){64, 2, 2, queries, keys, false});
    assert_attends_both_ways(&call);
}

static void attention_of_blocks_that_start_and_end_mid_tile(void **unused) {
    (void)unused;
    const rf_block_table queries = BLOCKS({0, 100, 28, 3, 0}, {0, 128, 70, 40, 0}, {0, 300, 1, 111, 0});
    const rf_block_table keys = BLOCKS({0, 37, 50, 5, 0}, {0, 130, 100, 61, 0}, {0, 290, 40, 170, 0});
    for (int dim = 64; dim <= 128; dim *= 2) {
        const rf_attention call = make_call((scene){dim, 1, 1, queries, keys, false});
        assert_attends_both_ways(&call);
    }
}

/* Two key blocks share tile 1, so it has no one score, and only the output is compared. */
static void attention_after_a_cache_that_ends_mid_tile(void **unused) {
    (void)unused;
    const rf_block_table keys = BLOCKS({0, 0, 100, 0, 0}, {0, 100, 28, 104, 0}, {0, 128, 30, 132, 0});
    const rf_attention call = make_call((scene){64, 1, 1, blocks_between(100, 158), keys, false});
    const outcome expected = expect(&call);
    run_call(&call);
    assert_output(&call, &expected);
}

static void attention_keeps_sequences_apart(void **unused) {
    (void)unused;
    const rf_block_table all =
        BLOCKS({0, 0, 128, 0, 0}, {5, 0, 128, 128, 0}, {5, 128, 20, 256, 0}, {0, 128, 3, 276, 0});
    const rf_attention call = make_call((scene){64, 1, 1, all, all, false});
    assert_attends_both_ways(&call);
}

/* Sequence 1 lies between the rows of sequences 0 and 2, whose tiles are short at both ends. */
static void no_other_sequence_reaches_a_result(void **unused) {
    (void)unused;
    static const double poisons[] = {INFINITY, NAN};
    const rf_block_table all = BLOCKS({0, 0, 128, 0, 0}, {0, 128, 5, 128, 0}, {1, 0, 90, 133, 0}, {2, 0, 70, 223, 0});
    for (size_t i = 0; i < RF_COUNT(poisons); i++) {
        const int dim = 64 << i;
        rf_attention call = make_call((scene){dim, 1, 1, all, all, false});
        call.gate = (rf_gate){i == 0 ? NULL : twin_copy_of(&(float){-100}, sizeof(float)), 1, 0, 0};
        const outcome expected = expect(&call);
        for (int row = 133; row < 223; row++) {
            expected.lse[row] = NAN; /* which is not compared */
            for (int c = 0; c < dim; c++) {
                put(head_at(call.q, row, 0, dim), 0, c, poisons[i]);
                put(head_at(call.k, row, 0, dim), 0, c, poisons[i]);
                put(head_at(call.v, row, 0, dim), 0, c, poisons[i]);
            }
        }
        run_call(&call);
        assert_output(&call, &expected);
    }
}

/* Three devices hold the keys. The first has none that the first query block sees, and the last takes its own in two
 * calls. */
static void partials_of_several_devices_merge_into_attention(void **unused) {
    (void)unused;
    enum { HEADS = 2, DEVICES = 3 };
    const rf_block_table keys =
        BLOCKS({0, 256, 30, 0, 0}, {0, 128, 128, 30, 0}, {0, 0, 50, 158, 0}, {0, 50, 78, 208, 0});
    for (int dim = 64; dim <= 128; dim *= 2) {
        const rf_attention whole = make_call((scene){dim, HEADS, 1, blocks_between(200, 286), keys, false});
        outcome expected = expect(&whole);
        const int64_t count = whole.q.rows * HEADS, floats = count * (dim + 1);
        float *partials = twin_memory((size_t)(DEVICES * floats) * sizeof(float));
        rf_attention call = whole;
        call.out.data = NULL;
        call.lse = NULL;
        call.state = blank_state(&whole);
        for (int block = 0; block < keys.count; block++) {
            call.keys = (rf_block_table){whole.keys.at + block, 1};
            call.resume = block == 3;
            call.partial = block == 2 ? NULL : partials + rf_min(block, DEVICES - 1) * floats;
            run_call(&call);
        }

        for (int c = 0; c <= dim; c++) assert_near(partials[c], c < dim ? 0 : -INFINITY, 0);
        for (int64_t at = 0; at < count; at++) {
            double sum = 0;
            for (int i = 0; i < DEVICES; i++) sum += exp((double)partials[i * floats + at * (dim + 1) + dim]);
            whole.lse[at] = (float)log(sum);
        }
        rf_heads out = whole.out;
        out.data = on_device(out.data);
        run_on_device(merge, out, dim, on_device(partials), DEVICES);
        assert_output(&whole, &expected);
    }
}

static void attention_within_a_window(void **unused) {
    (void)unused;
    /* At 65 the query at 256 just misses tile 2, and at 66 it sees one key of it. */
    static const int windows[] = {1, 2, 64, 65, 66, 200, INT32_MAX};
    rf_attention call = make_call((scene){64, 1, 1, blocks_between(256, 384), blocks_between(0, 384), false});
    for (size_t i = 0; i < RF_COUNT(windows); i++) {
        call.window = windows[i];
        assert_attends_both_ways(&call);
    }
}

static void attention_takes_any_scale_and_strides(void **unused) {
    (void)unused;
    rf_attention call = make_call((scene){128, 4, 2, blocks_between(120, 140), blocks_between(0, 140), true});
    call.scale = 0.3F;
    assert_attends_whole(&call);
}

static void attention_may_overwrite_q(void **unused) {
    (void)unused;
    for (int panels = 0; panels <= 1; panels++) {
        const rf_block_table all = blocks_between(0, 160);
        rf_attention call = make_call((scene){64, 2, 1, all, all, false});
        call.out = call.q;
        call.lse = NULL;
        const outcome expected = expect(&call);
        assert_attends(&call, &expected, panels);
    }
}

static void attention_visits_only_its_span(void **unused) {
    (void)unused;
    rf_attention call = make_call((scene){64, 1, 1, blocks_between(100, 200), blocks_between(0, 200), false});
    call.span = RF_DIAGONAL;
    assert_attends_whole(&call);
    call.span = RF_BELOW_DIAGONAL;
    assert_attends_whole(&call);
}

static void a_query_that_sees_nothing_gets_zeros(void **unused) {
    (void)unused;
    rf_attention call = make_call((scene){64, 2, 1, blocks_between(0, 128), BLOCKS({0, 70, 20, 0, 0}), false});
    assert_attends_both_ways(&call);
    call.keys.count = 0;
    assert_attends_both_ways(&call);
}

static void attention_of_no_queries_does_nothing(void **unused) {
    (void)unused;
    const rf_attention call = make_call((scene){64, 2, 1, blocks_between(0, 0), blocks_between(0, 70), false});
    assert_attends_both_ways(&call);
}

static void an_empty_visit_leaves_the_state_alone(void **unused) {
    (void)unused;
    const rf_block_table keys =
        BLOCKS({0, 0, 128, 0, 0}, {0, 128, 50, 128, 0}, {0, 256, 128, 178, 0}, {1, 0, 64, 306, 0});
    const rf_attention call = make_call((scene){64, 2, 1, blocks_between(128, 178), keys, false});
    const outcome expected = expect(&call);
    const size_t bytes = rf_attention_state_bytes(call.queries.count, call.q.heads, call.head_dim);
    rf_attention step = call;
    step.state = blank_state(&call);
    step.out.data = NULL;
    step.lse = NULL;
    step.keys.count = 0; /* even a first visit may be empty */
    run_call(&step);
    step.resume = true;
    step.keys = call.keys;
    run_call(&step);

    const void *before = memcpy(host_memory(bytes), step.state, bytes);
    step.keys = (rf_block_table){call.keys.at + 2, 2}; /* later keys, and another sequence's */
    run_call(&step);
    assert_memory_equal(step.state, before, bytes);
    step.keys = (rf_block_table){call.keys.at, 1}; /* keys that the gate drops */
    step.gate = (rf_gate){twin_copy_of((float[]){INFINITY, INFINITY}, sizeof(float[2])), 1, 0, 0};
    run_call(&step);
    assert_memory_equal(step.state, before, bytes);

    step.keys.count = 0;
    step.out = call.out;
    step.lse = call.lse;
    run_call(&step);
    assert_output(&call, &expected);
}

/* Channel 0 adds each key block's offset to its scores. */
static void steps_whose_maxima_differ_by_100(void **unused) {
    (void)unused;
    static const double offsets[][3] = {{100, -100, 0}, {0, 100, -100}, {-100, -200, 100}, {-300, -300, -300}};
    const rf_attention call = make_call((scene){64, 1, 1, blocks_between(256, 296), blocks_between(0, 296), false});
    for (int row = 0; row < call.q.rows; row++) put(head_at(call.q, row, 0, 64), 0, 0, 8);
    for (size_t i = 0; i < RF_COUNT(offsets); i++) {
        for (int row = 0; row < call.k.rows; row++)
            put(head_at(call.k, row, 0, 64), 0, 0, offsets[i][row / RF_BLOCK_ROWS]);
        const outcome expected = expect(&call);
        assert_attends(&call, &expected, 3);
    }
}

static void the_error_does_not_grow_with_the_steps(void **unused) {
    (void)unused;
    const rf_attention call = make_call((scene){128, 1, 1, blocks_between(896, 1024), blocks_between(0, 1024), false});
    const outcome expected = expect(&call);
    const double whole = assert_attends(&call, &expected, 0);
    for (int panels = 1; panels <= 8; panels *= 2) assert_true(assert_attends(&call, &expected, panels) <= 1.1 * whole);
}

static int draw(int below) {
    static uint64_t draws;
    return (int)(rf_random_bits(7, draws++) % (uint64_t)below);
}

/* The positions up to `end`, cut anywhere and shuffled. */
static rf_block_table scattered_blocks(int end) {
    rf_block *blocks = host_memory((size_t)end * sizeof(rf_block));
    int count = 0;
    for (int position = 0, rows = 0; position < end; position += rows) {
        rows = (int)rf_min(1 + draw(200), rf_min(end - position, RF_BLOCK_ROWS - position % RF_BLOCK_ROWS));
        const int place = draw(++count);
        if (place < count - 1) blocks[count - 1] = blocks[place];
        blocks[place] = (rf_block){0, position, rows, position, 0};
    }
    return (rf_block_table){blocks, count};
}

/* The reference sees whole blocks in order. The kernel gets their pieces in any order, a few to a call. */
static void any_split_of_the_keys_gives_the_same_attention(void **unused) {
    (void)unused;
    for (int trial = 0; trial < 8; trial++) {
        const int end = 1 + draw(500), first = end - 1 - draw((int)rf_min(end, 100));
        rf_attention call =
            make_call((scene){64 << trial % 2, 1, 1, blocks_between(first, end), blocks_between(0, end), false});
        call.window = trial % 3 == 0 ? 1 + draw(end) : 0;
        const outcome expected = expect(&call);
        const rf_block_table pieces = scattered_blocks(end);
        rf_attention step = call;
        step.state = blank_state(&call);
        step.keys = (rf_block_table){twin_copy_of(pieces.at, (size_t)pieces.count * sizeof(rf_block)), 0};
        for (int left = pieces.count; left > 0; step.resume = true) {
            step.keys = (rf_block_table){step.keys.at + step.keys.count, draw(left + 1)};
            left -= step.keys.count;
            step.out.data = left == 0 ? call.out.data : NULL;
            step.lse = left == 0 ? call.lse : NULL;
            run_call(&step);
        }
        assert_output(&call, &expected);
    }
}

int test_attention(void) {
    const struct CMUnitTest attention[] = {
        device_test(attention_of_any_length),
        device_test(attention_counts_causal_tiles),
        device_test(attention_with_equal_scores_is_a_mean),
        device_test(attention_of_28_heads_on_4),
        device_test(attention_uses_global_positions),
        device_test(attention_of_blocks_that_start_and_end_mid_tile),
        device_test(attention_after_a_cache_that_ends_mid_tile),
        device_test(attention_keeps_sequences_apart),
        device_test(no_other_sequence_reaches_a_result),
        device_test(partials_of_several_devices_merge_into_attention),
        device_test(attention_within_a_window),
        device_test(attention_takes_any_scale_and_strides),
        device_test(attention_may_overwrite_q),
        device_test(attention_visits_only_its_span),
        device_test(a_query_that_sees_nothing_gets_zeros),
        device_test(attention_of_no_queries_does_nothing),
        device_test(an_empty_visit_leaves_the_state_alone),
        device_test(steps_whose_maxima_differ_by_100),
        device_test(any_split_of_the_keys_gives_the_same_attention),
        device_test(the_error_does_not_grow_with_the_steps),
    };
    return cmocka_run_group_tests(attention, NULL, NULL);
}
