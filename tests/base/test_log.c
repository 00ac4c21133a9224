/* The log that jobs resume from. */
#include "base/log.h"
#include "tests/base/scratch.h"

static const rf_log_format FORMAT = {.first_key = "n", .noun = "a step", .flag = "--steps", .exact = true};

static json_t *step(int number) {
    return json_pack("{si sf ss% s[bn]}", "n", number, "third", number / 3.0, "text", "白\0\"\n😀", (size_t)10, "list",
                     1);
}

static rf_status take_step(void *context, int line, json_t *object) {
    int *steps = context;
    (void)line;
    json_t *expected = step((*steps)++);
    const bool same = json_equal(object, expected);
    json_decref(expected);
    return same ? RF_OK : rf_refuse("it is another job's.");
}

/* Resumes, does what is left of so many steps, and returns how many it found done. */
static int finish(int all) {
    rf_log log = {0};
    int found = 0;
    assert_ok(rf_log_open(&log, &FORMAT, "log", take_step, &found));
    for (int number = found; number < all; number++) assert_ok(rf_log_add(&log, step(number)));
    assert_ok(rf_log_sync(&log));
    rf_log_close(&log);
    return found;
}

static void a_log_cut_at_any_byte_resumes_to_the_same_bytes(void **state) {
    (void)state;
    char *whole = NULL, *again = NULL;
    size_t bytes = 0, bytes_again = 0;
    finish(3);
    assert_ok(rf_read_file("log", &whole, &bytes));
    int lines = 0;
    for (size_t cut = 0; cut < bytes - 1; cut++) {
        lines += whole[cut] == '\n';
        put_bytes("log", whole, cut);
        assert_int_equal(finish(3), lines);
        assert_ok(rf_read_file("log", &again, &bytes_again));
        assert_string_equal(again, whole);
        free(again);
    }
    free(whole);
}

static rf_status open_and_close(void) {
    rf_log log = {0};
    const rf_status status = rf_log_open(&log, &FORMAT, "log", take_step, &(int){0});
    rf_log_close(&log);
    return status;
}

static void refuses_what_is_not_its_own(void **state) {
    (void)state;
    put_text("log", "\r\n{\"other\": ");
    assert_refused(open_and_close(), "log, line 2, is not a step");
    put_text("log", "{\"n\": \n");
    assert_refused(open_and_close(), "give --steps another file");
    put_text("log", "{\"n\": 7}\n");
    assert_refused(open_and_close(), "log, line 1: it is another job's.");
}

static void has_one_writer_until_it_is_removed(void **state) {
    (void)state;
    rf_log log = {0};
    assert_ok(rf_log_open(&log, &FORMAT, "log", take_step, &(int){0}));
    assert_refused(open_and_close(), "another job is writing");
    rf_log_remove(&log);
    assert_int_equal(count_files(), 0);
    assert_ok(open_and_close());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_log_cut_at_any_byte_resumes_to_the_same_bytes),
        scratch_test(refuses_what_is_not_its_own),
        scratch_test(has_one_writer_until_it_is_removed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
