#include <math.h>

#include "scheduler/batch_time.h"
#include "tests/unit.h"

enum { RANKS = 8, AMPLE = 1000 };

/* One layer, in which a whole block takes a second on a rank of speed 1, and attention is free. */
static double seconds(rf_batch_item item, int ring_size, const double *speeds, int first_holds, rf_link_rate link) {
    rf_capability capabilities[RANKS];
    int most[RANKS];
    for (int rank = 0; rank < ring_size; rank++) {
        capabilities[rank] = (rf_capability){1, speeds[rank] * RF_BLOCK_ROWS, 0};
        most[rank] = rank == 0 ? first_holds : AMPLE;
    }
    const rf_batch batch = {.items = &item,
                            .item_count = 1,
                            .ring_size = ring_size,
                            .capabilities = capabilities,
                            .most_blocks = most,
                            .most_alone = most,
                            .cost = {.work = {0.5, 1, 0}, .layers = 1, .head_per_token = 0.5, .row_bytes = 1},
                            .link = link};
    const rf_batch_load load = rf_batch_load_of(&batch, 0);
    const rf_batch_ring ring = rf_batch_ring_at(&batch, 0, ring_size);
    return rf_batch_seconds(&batch, &load, &ring);
}

static rf_batch_item whole(int blocks) { return (rf_batch_item){1, blocks, blocks * RF_BLOCK_ROWS, 0}; }

static const double EQUAL[RANKS] = {1, 1, 1, 1, 1, 1, 1, 1};
static const rf_link_rate FREE = {INFINITY, 0};

#define assert_near(value, expected) assert_true(fabs((value) / (expected)-1) < 1e-6)

static void two_kinds_of_rank_take_as_long_as_dealing_their_blocks(void **state) {
    (void)state;
    for (int fast = 1; fast <= RANKS; fast++)
        for (int tenths = 11; tenths < 70; tenths += 7) {
            double speeds[RANKS], busy[RANKS] = {0};
            for (int rank = 0; rank < RANKS; rank++) speeds[rank] = rank < fast ? tenths / 10.0 : 1;
            for (int blocks = 1; blocks < 100; blocks++) {
                int best = 0;
                for (int rank = 1; rank < RANKS; rank++)
                    if (busy[rank] + 1 / speeds[rank] < busy[best] + 1 / speeds[best]) best = rank;
                busy[best] += 1 / speeds[best];
                assert_near(seconds(whole(blocks), RANKS, speeds, AMPLE, FREE), busy[best]);
            }
        }
}

static void no_ring_is_faster_than_its_heaviest_block(void **state) {
    (void)state;
    assert_near(seconds((rf_batch_item){1, 2, RF_BLOCK_ROWS + 1, 0}, RANKS, EQUAL, AMPLE, FREE), 1);
}

static void a_full_rank_leaves_its_share_to_the_others(void **state) {
    (void)state;
    assert_near(seconds(whole(100), 3, (double[]){8, 1, 1}, AMPLE, FREE), 10);
    assert_near(seconds(whole(100), 3, (double[]){8, 1, 1}, 20, FREE), 40);
}

static void links_carry_cached_blocks_too_and_hide_behind_attention(void **state) {
    (void)state;
    const rf_link_rate link = {RF_BLOCK_ROWS, 0.25}; /* a block a second */
    const double travel = 64 * 3 / 4.0 + 8 * 3 * 0.25;
    rf_batch_item item = whole(64);
    assert_near(seconds(item, 1, EQUAL, AMPLE, link), 64);
    assert_near(seconds(item, 4, EQUAL, AMPLE, link), 16 + travel);
    item.pairs = 4 * (travel - 1);
    assert_near(seconds(item, 4, EQUAL, AMPLE, link), 16 + travel);
    item.pairs = 4 * (travel + 1);
    assert_near(seconds(item, 4, EQUAL, AMPLE, link), 16 + travel + 1);
    assert_near(seconds((rf_batch_item){1, 64, 4 * RF_BLOCK_ROWS, 0}, 4, EQUAL, AMPLE, link), 1 + travel);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_kinds_of_rank_take_as_long_as_dealing_their_blocks),
        cmocka_unit_test(no_ring_is_faster_than_its_heaviest_block),
        cmocka_unit_test(a_full_rank_leaves_its_share_to_the_others),
        cmocka_unit_test(links_carry_cached_blocks_too_and_hide_behind_attention),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
