/* The pure parts of calibrate --max-loss. */
#include <math.h>
#include <stdbool.h>

#include "base/random.h"
#include "calib/candidates.h"
#include "calib/loss.h"
#include "tests/unit.h"

enum { LAYERS = 4, CANDIDATES = 5, MIXES = 625, TOKENS = 2048, VOCABULARY = 50000 };

static rf_tradeoff total(const rf_tradeoff *points, const int *chosen) {
    rf_tradeoff sum = {0, 0};
    for (int layer = 0; layer < LAYERS; layer++) {
        sum.error += points[layer * CANDIDATES + chosen[layer]].error;
        sum.work += points[layer * CANDIDATES + chosen[layer]].work / LAYERS;
    }
    return sum;
}

static void no_mix_beats_a_swap(void **unused) {
    (void)unused;
    for (uint64_t seed = 0; seed < 50; seed++) {
        rf_tradeoff points[LAYERS * CANDIDATES];
        rf_swap swaps[LAYERS * CANDIDATES];
        for (uint64_t i = 0; i < (uint64_t)LAYERS * CANDIDATES; i++)
            points[i] = i % CANDIDATES == 0 ? (rf_tradeoff){0, 1}
                                            : (rf_tradeoff){exp((double)rf_random_normal(seed, 2 * i)),
                                                            (double)(rf_random_bits(seed, 2 * i + 1) % 1100) / 1000};
        const int count = rf_order_swaps(points, LAYERS, CANDIDATES, swaps);
        assert_true(count > 0);
        for (int applied = 1; applied <= count; applied++) {
            int chosen[LAYERS];
            rf_apply_swaps(swaps, applied, LAYERS, chosen);
            const rf_tradeoff ours = total(points, chosen);
            assert_true(fabs(ours.work - swaps[applied - 1].work) < 1e-12);
            for (int mix = 0; mix < MIXES; mix++) {
                const rf_tradeoff other = total(points, (int[]){mix % 5, mix / 5 % 5, mix / 25 % 5, mix / 125});
                assert_false(other.work < ours.work - 1e-12 && (other.error < ours.error || applied == count));
            }
        }
    }
}

/* Marks the tokens that only a needle's first run can predict: those after the first six of its second. */
static int find_answers(bool *answer) {
    int32_t ids[TOKENS] = {0};
    int count = 0;
    rf_plant_needles(ids, TOKENS, VOCABULARY, 7);
    for (int at = 6; at < TOKENS; at++) {
        answer[at] = false;
        for (int earlier = 6; earlier < at && ids[at] && ids[at - 6]; earlier++)
            answer[at] = answer[at] || memcmp(ids + at - 6, ids + earlier - 6, 7 * sizeof *ids) == 0;
        count += answer[at];
    }
    return count;
}

static rf_loss loss_of(float at_answers, float elsewhere) {
    bool answer[TOKENS] = {false};
    float dense[TOKENS - 1], sparse[TOKENS - 1];
    assert_int_equal(find_answers(answer), 4 * TOKENS / 256);
    for (int at = 1; at < TOKENS; at++) {
        dense[at - 1] = logf(0.8F);
        sparse[at - 1] = logf(answer[at] ? at_answers : elsewhere);
    }
    rf_loss loss = {0};
    rf_loss_add(&loss, dense, sparse, TOKENS);
    return loss;
}

static void lost_needles_count_though_perplexity_holds(void **unused) {
    (void)unused;
    const rf_loss loss = loss_of(0.3F, 0.8F);
    assert_true(fabs(rf_retrieval_loss(&loss) - 0.5) < 1e-6);
    assert_true(rf_perplexity_loss(&loss) == 0);
}

static void perplexity_counts_though_needles_hold(void **unused) {
    (void)unused;
    const rf_loss loss = loss_of(0.8F, 0.64F);
    assert_true(rf_retrieval_loss(&loss) == 0);
    assert_true(fabs(rf_perplexity_loss(&loss) - 0.25) < 1e-6);
}

static void a_loss_stands_a_standard_error_above_the_mean(void **unused) {
    (void)unused;
    const rf_loss loss = {.recall = {.count = 2, .sum = 0.1 + 0.3, .squares = 0.01 + 0.09}};
    assert_true(fabs(rf_retrieval_loss(&loss) - 0.3) < 1e-12);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_mix_beats_a_swap),
        cmocka_unit_test(lost_needles_count_though_perplexity_holds),
        cmocka_unit_test(perplexity_counts_though_needles_hold),
        cmocka_unit_test(a_loss_stands_a_standard_error_above_the_mean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
