#include <limits.h>
#include <math.h>

#include "scheduler/cost.h"
#include "tests/unit.h"

enum { TOKENS = 16 << 10, LAYERS = 3 };

static const rf_job_cost COST = {.work = {.per_token = 4e8, .per_pair = 16384},
                                 .layers = LAYERS,
                                 .kv_per_token = 2e7,
                                 .q_per_token = 3e7,
                                 .head_per_token = 1e9,
                                 .row_bytes = 4096};

static double predict(int ring_size, double bytes_per_second) {
    const rf_capability capabilities[] = {{1e12, 2e12, 0}, {1e12, 2e12, 0}};
    rf_layout layout;
    rf_rank_time times[2] = {{0, 0}, {0, 0}};
    const rf_sequence prompt = {.tokens = TOKENS};
    rf_pack pack;
    assert_ok(rf_pack_make(&prompt, 1, (rf_sharing){0}, &pack));
    assert_ok(rf_layout_make(RF_DEALT, &pack, ring_size, &COST.work, capabilities, (int[]){INT_MAX, INT_MAX}, &layout));
    assert_ok(rf_predict(&layout, &COST, capabilities, (rf_link_rate){bytes_per_second, 0}, times));
    rf_layout_free(&layout);
    rf_pack_free(&pack);
    return fmax(times[0].end, times[1].end);
}

static void free_links_leave_the_operations_over_the_rates(void **state) {
    (void)state;
    const double alone = LAYERS * 16384.0 * TOKENS * (TOKENS + 1) / 2 / 1e12 + TOKENS * (LAYERS * 4e8 + 1e9) / 2e12;
    assert_true(fabs(predict(1, 1) / alone - 1) < 1e-9);
    assert_true(fabs(predict(2, INFINITY) / (alone / 2) - 1) < 0.01);
}

static void slow_links_leave_the_bytes_over_the_bandwidth(void **state) {
    (void)state;
    assert_true(fabs(predict(2, 1e3) / (LAYERS * 4096.0 * TOKENS / 2 / 1e3) - 1) < 0.01);
}

static void pairs_and_tiles_are_those_that_the_mask_shows(void **state) {
    (void)state;
    const int windows[] = {0, 1, 64, 65, 150, 1000};
    for (const int *window = windows; window < windows + 6; window++) {
        int64_t pairs = 0, tiles = 0;
        char seen[6][11] = {{0}};
        for (int query = 0; query < 700; query++) {
            for (int key = query; key >= 0 && (*window == 0 || query - key < *window); key--, pairs++) {
                tiles += !seen[query / 128][key / 64];
                seen[query / 128][key / 64] = 1;
            }
            assert_int_equal(rf_visible_pairs(0, query + 1, *window), pairs);
            assert_int_equal(rf_causal_tiles(query + 1, *window), tiles);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(free_links_leave_the_operations_over_the_rates),
        cmocka_unit_test(slow_links_leave_the_bytes_over_the_bandwidth),
        cmocka_unit_test(pairs_and_tiles_are_those_that_the_mask_shows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
