/* The sketch by which a calibration knows its samples again. */
#include <math.h>

#include "base/random.h"
#include "base/sizes.h"
#include "model/sparse/texts.h"
#include "tests/unit.h"

enum { BOOK = 1 << 17 };

static int32_t books[3][BOOK];

static rf_text_sketch sketch_of_two_books(void) {
    rf_text_sketch sketch = {0};
    for (int book = 0; book < 3; book++)
        for (int i = 0; i < BOOK; i++) books[book][i] = (int32_t)(rf_random_bits((uint64_t)book, (uint64_t)i) % 512);
    assert_ok(rf_sketch_add(&sketch, books[0], BOOK));
    assert_ok(rf_sketch_add(&sketch, books[1], BOOK));
    return sketch;
}

static void knows_a_passage_wherever_it_was_cut(void **state) {
    (void)state;
    const rf_text_sketch sketch = sketch_of_two_books();
    for (int first = 1; first < BOOK - 1024; first += 9973) {
        assert_true(rf_sketch_overlap(&sketch, books[first % 2] + first, 1024) == 1);
        assert_true(rf_sketch_overlap(&sketch, books[2] + first, 1024) == 0);
    }
    memcpy(books[2], books[0] + 5, BOOK / 4 * sizeof books[0][0]);
    assert_true(fabs(rf_sketch_overlap(&sketch, books[2], BOOK) - 0.25) < 0.03);
    assert_true(isnan(rf_sketch_overlap(&sketch, books[0], 31)));
    assert_true(isnan(rf_sketch_overlap(&(rf_text_sketch){0}, books[0], BOOK)));
    free(sketch.hashes);
}

static void is_read_back_as_it_was_printed(void **state) {
    (void)state;
    rf_text_sketch sketch = sketch_of_two_books(), read = {0};
    char *text = NULL;
    assert_ok(rf_sketch_print(&sketch, &text));
    assert_ok(rf_sketch_parse(text, &read));
    assert_int_equal(read.count, sketch.count);
    assert_memory_equal(read.hashes, sketch.hashes, (size_t)sketch.count * sizeof *read.hashes);
    free(text);
    free(read.hashes);
    free(sketch.hashes);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(knows_a_passage_wherever_it_was_cut),
                                       cmocka_unit_test(is_read_back_as_it_was_printed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
