/* No output replaces a file that the job reads, or another that it writes. */
#include <fcntl.h>

#include "base/guard.h"
#include "tests/base/scratch.h"

typedef rf_status claim(rf_guard *guard, const char *flag, const char *path);

static rf_status both(claim *first, const char *a, claim *second, const char *b) {
    rf_guard guard = {0};
    assert_ok(first(&guard, "--a", a));
    const rf_status status = second(&guard, "--b", b);
    rf_guard_close(&guard);
    return status;
}

static void sees_one_file_under_any_name(void **state) {
    (void)state;
    put_text("f", "text");
    assert_ok(rf_make_folders("d"));
    assert_int_equal(link("f", "hard") | symlink("f", "soft") | symlink("new", "dangling") | symlink(".", "here"), 0);
    const char *const pairs[][2] = {{"f", "f"},     {"f", "d/../f"},     {"f", "hard"},      {"f", "soft"},
                                    {"new", "new"}, {"new", "here/new"}, {"new", "dangling"}};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        const char *a = pairs[i][0], *b = pairs[i][1];
        assert_ok(both(rf_guard_input, a, rf_guard_input, b));
        assert_refused(both(rf_guard_input, a, rf_guard_output, b), "--b and --a both name");
        assert_refused(both(rf_guard_output, a, rf_guard_input, b), "--a and --b both name");
        assert_refused(both(rf_guard_output, a, rf_guard_log, b), "both name");
    }
    assert_ok(both(rf_guard_output, "new", rf_guard_output, "d/new"));
    assert_ok(both(rf_guard_output, NULL, rf_guard_log, NULL));
    assert_refused(both(rf_guard_input, "f", rf_guard_log, "absent/new"), "cannot write absent/new");
    assert_int_equal(count_files(), 6);
}

static void sees_the_file_on_standard_input(void **state) {
    (void)state;
    put_text("f", "text");
    assert_non_null(freopen("f", "r", stdin));
    assert_refused(both(rf_guard_input, "-", rf_guard_output, "f"), "both name");
    assert_ok(both(rf_guard_input, "-", rf_guard_output, "g"));
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(sees_one_file_under_any_name),
                                       scratch_test(sees_the_file_on_standard_input)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
