#include <math.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/random.h"
#include "base/sizes.h"
#include "base/table.h"
#include "tests/base/scratch.h"

typedef struct {
    double version;
    const char *name;
    double count, rate, change;
    const char *note;
} row;

#define FIELD(field) .name = #field, .offset = offsetof(row, field)

static const rf_column columns[] = {{FIELD(version), RF_WHOLE, .needed = true},
                                    {FIELD(name), RF_TEXT, .needed = true},
                                    {FIELD(count), RF_WHOLE},
                                    {.name = "hit_rate", offsetof(row, rate), RF_REAL},
                                    {FIELD(change), RF_PERCENT},
                                    {FIELD(note), RF_TEXT},
                                    {0}};
static const rf_table_format format = {"try", "hit_rate", 1, sizeof(row), columns, NULL};
static const row example = {1, "new", 3, 0.25, -1.5, "a;b"};

static rf_status append(const row *cells) {
    rf_table table = {.format = &format};
    rf_status status = rf_table_add(&table, cells);
    if (status == RF_OK) status = rf_table_append(&table, 0, "t");
    rf_table_free(&table);
    return status;
}

static void assert_holds(const char *expected) {
    char *text = NULL;
    size_t bytes = 0;
    assert_ok(rf_read_file("t", &text, &bytes));
    assert_string_equal(text, expected);
    free(text);
}

static void reads_what_spreadsheets_save(void **state) {
    (void)state;
    static const char *const files[] = {
        "version,name,count,hit_rate,change,note\n1,a,2,0.5,-3,\n",
        "\xef\xbb\xbfsep=;\r\nOur \"hit_rate\r\nchange;version;name;hit_rate;count\r\n;;\r\n-3,0;1;a;0,5;2\r\n",
        "Version\tName\tCount\tHit Rate\tChange\r1.0\t a \t2.0\t50%\t-3%",
        "\"\",\"version\",\"name\",\"count\",\"hit_rate\",\"change\",\"note\"\n\"1\",1,\"a\",2,5e-01,-3,NA\n",
    };
    for (size_t i = 0; i < RF_COUNT(files); i++) {
        rf_table table = {.format = &format};
        put_text("t", files[i]);
        assert_ok(rf_table_read("t", NULL, &table, 1));
        assert_int_equal(table.count, 1);
        const row *read = table.rows[0];
        assert_string_equal(read->name, "a");
        assert_string_equal(read->note, "");
        assert_true(read->count == 2 && read->rate == 0.5 && read->change == -3);
        rf_table_free(&table);
    }
}

static void refuses_what_it_cannot_trust_and_leaves_it_whole(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"version,name,seconds\n1,a,2\n", "is not from `ringfill try`"},
        {"version,name,hit_rate\n2,a,fast\n", "line 2 is of version 2"},
        {"version,name,hit_rate\n1,a,-1\n", "below zero"},
        {"version,name,hit_rate\n1,a,1,5\n", "has 4 cells"},
        {"version,name,hit_rate\n1,\"a\n", "never closed"},
        {"version,name,name,hit_rate\n", "two columns are named name"},
        {"version,name,rate\n1,a,1\nversion,name,hit_rate\n1,b,1\n", "line 1 is no title"},
    };
    for (size_t i = 0; i < RF_COUNT(cases); i++) {
        put_text("t", cases[i][0]);
        assert_refused(rf_table_check_file(&format, "t", &(int){0}), cases[i][1]);
        assert_refused(append(&example), cases[i][1]);
        assert_holds(cases[i][0]);
    }
}

static void adds_rows_in_the_files_own_manner(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "version,name,count,hit_rate,change,note\n1,new,3,0.25,-1.5,\"a;b\"\n"},
        {"version,name,hit_rate\n1,\"o\nld\",1",
         "version,name,hit_rate,count,change,note\n1,\"o\nld\",1,,,\n1,new,0.25,3,-1.5,\"a;b\"\n"},
        {"\xef\xbb\xbfTitle\r\nmine;hit_rate;name;version\r\n=A1;0,5;old;1\r\n",
         "\xef\xbb\xbfTitle\r\nmine;hit_rate;name;version;count;change;note\r\n=A1;0,5;old;1;;;\r\n"
         ";0,25;new;1;3;-1,5;\"a;b\"\r\n"},
    };
    for (size_t i = 0; i < RF_COUNT(cases); i++) {
        put_text("t", cases[i][0]);
        assert_ok(append(&example));
        assert_holds(cases[i][1]);
    }
}

static void keeps_text_from_running_as_a_formula(void **state) {
    (void)state;
    assert_ok(append(&(row){1, "=1+1", NAN, INFINITY, -1, " @caf\xe9"}));
    assert_holds("version,name,count,hit_rate,change,note\n1,'=1+1,,,-1,' @caf?\n");
}

static void any_text_comes_back(void **state) {
    (void)state;
    static const char *const pieces[] = {"\"", ",", ";", "\t",       "|",        "\n", "\r",
                                         "'",  "=", "-", "\xc3\xa9", "hit_rate", "NA"};
    rf_table written = {.format = &format}, read = {.format = &format};
    for (uint64_t seed = 0; seed < 500; seed++) {
        rf_path text = {""};
        char *end = text.text;
        for (uint64_t i = 0; i <= seed % 5; i++) end = stpcpy(end, pieces[rf_random_bits(seed, i) % RF_COUNT(pieces)]);
        assert_ok(rf_table_add(&written, &(row){1, text.text, 0, 0, 0, text.text}));
    }
    assert_ok(rf_table_append(&written, 0, "t"));
    assert_ok(rf_table_read("t", NULL, &read, 1));
    json_t *before = rf_table_json(&written), *after = rf_table_json(&read);
    assert_true(json_equal(before, after));
    json_decref(before);
    json_decref(after);
    rf_table_free(&written);
    rf_table_free(&read);
}

/* Whether it is added to or has to be widened. */
static void a_full_disk_leaves_the_file_as_it_was(void **state) {
    (void)state;
    static const char *const files[] = {"version,name,count,hit_rate,change,note\n", "version,name,hit_rate\n"};
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    for (size_t i = 0; i < RF_COUNT(files); i++) {
        put_text("t", files[i]);
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){strlen(files[i]) + 5, before.rlim_max});
        const rf_status status = append(&example);
        setrlimit(RLIMIT_FSIZE, &before);
        assert_int_equal(status, RF_FAILED);
        assert_holds(files[i]);
        assert_int_equal(count_files(), 1);
    }
}

static void jobs_that_share_a_file_lose_no_row(void **state) {
    (void)state;
    enum { JOBS = 6 };
    put_text("t", "version,name,hit_rate\n1,old,1\n");
    for (int job = 0; job < JOBS; job++)
        if (fork() == 0) _exit(append(&example) != RF_OK);
    for (int job = 0, status = 0; job < JOBS; job++) assert_true(wait(&status) > 0 && status == 0);
    int rows = 0;
    assert_ok(rf_table_check_file(&format, "t", &rows));
    assert_int_equal(rows, 1 + JOBS);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(reads_what_spreadsheets_save),
                                       scratch_test(refuses_what_it_cannot_trust_and_leaves_it_whole),
                                       scratch_test(adds_rows_in_the_files_own_manner),
                                       scratch_test(keeps_text_from_running_as_a_formula),
                                       scratch_test(any_text_comes_back),
                                       scratch_test(a_full_disk_leaves_the_file_as_it_was),
                                       scratch_test(jobs_that_share_a_file_lose_no_row)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
