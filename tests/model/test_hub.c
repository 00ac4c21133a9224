#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/hub.h"
#include "tests/base/scratch.h"

static void cache_model(const char *cache, const char *repository) {
    rf_path path;
    assert_ok(rf_path_format(&path, "%s/%s/snapshots/12fd", cache, repository));
    assert_ok(rf_make_folders(path.text));
    assert_ok(rf_path_format(&path, "%s/%s/refs", cache, repository));
    assert_ok(rf_make_folders(path.text));
    assert_ok(rf_path_format(&path, "%s/%s/refs/main", cache, repository));
    put_text(path.text, "12fd\n");
}

static void assert_found(const char *name, const char *expected) {
    rf_path folder;
    assert_ok(rf_find_model(name, &folder));
    assert_string_equal(folder.text, expected);
}

static void the_most_specific_variable_wins(void **state) {
    (void)state;
    static const char *const steps[][3] = {
        {"HOME", "home", "home/.cache/huggingface/hub"},
        {"XDG_CACHE_HOME", "xdg", "xdg/huggingface/hub"},
        {"HF_HOME", "~/hf", "home/hf/hub"},
        {"HUGGINGFACE_HUB_CACHE", "old", "old"},
        {"HF_HUB_CACHE", "new", "new"},
    };
    for (int i = 0; i < 5; i++) setenv(steps[i][0], "", 1);
    rf_path path;
    assert_refused(rf_find_model("Qwen/Qwen2.5-7B", &path), "neither HF_HOME nor HOME");
    for (int i = 0; i < 5; i++) {
        setenv(steps[i][0], steps[i][1], 1);
        assert_refused(rf_find_model("Qwen/Qwen2.5-7B", &path), "hf download Qwen/Qwen2.5-7B");
        cache_model(steps[i][2], "models--Qwen--Qwen2.5-7B");
        assert_ok(rf_path_format(&path, "%s/models--Qwen--Qwen2.5-7B/snapshots/12fd", steps[i][2]));
        assert_found("Qwen/Qwen2.5-7B", path.text);
    }
}

static void expands_a_variable_as_huggingface_hub_does(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"$SCRATCH/hf", "big/hf"},
        {"${SCRATCH}_2/$SCRATCH", "big_2/big"},
        {"~", "me"},
        {"~/$SCRATCH", "me/big"},
        {"$ABSENT/${ABSENT}", "$ABSENT/${ABSENT}"},
        {"a$/${SCRATCH", "a$/${SCRATCH"},
        {"~nobody-here/a", "~nobody-here/a"},
    };
    setenv("HOME", "me", 1);
    setenv("SCRATCH", "big", 1);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rf_path path;
        setenv("HF_HUB_CACHE", cases[i][0], 1);
        cache_model(cases[i][1], "models--a--expanded");
        assert_ok(rf_path_format(&path, "%s/models--a--expanded/snapshots/12fd", cases[i][1]));
        assert_found("a/expanded", path.text);
    }
}

static void tells_folders_from_hub_names(void **state) {
    (void)state;
    setenv("HF_HUB_CACHE", "cache", 1);
    cache_model("cache", "models--solo");
    assert_found("solo", "cache/models--solo/snapshots/12fd");
    assert_ok(rf_make_folders("solo"));
    assert_found("solo", "solo");

    rf_path folder;
    put_text("solo/model.gguf", "");
    assert_refused(rf_find_model("solo/model.gguf", &folder), "is a file");
    static const char *const paths[] = {"", "./a", "../absent", "/absent", "a/b/c", "a/", "a b"};
    for (int i = 0; i < 7; i++) assert_refused(rf_find_model(paths[i], &folder), "cannot open the model folder");
}

static void a_broken_download_gets_the_line_to_run(void **state) {
    (void)state;
    rf_checkpoint *checkpoint = NULL;
    setenv("HF_HUB_CACHE", "cache", 1);
    cache_model("cache", "models--a--b");
    assert_refused(rf_checkpoint_open("a/b", NULL, &checkpoint), "no config.json. Get it with: hf download a/b");
    put_text("cache/models--a--b/snapshots/12fd/config.json", "{\"model_type\": \"llama\"}");
    assert_int_equal(symlink("../../blobs/5af5", "cache/models--a--b/snapshots/12fd/model.safetensors"), 0);
    assert_refused(rf_checkpoint_open("a/b", NULL, &checkpoint), "model.safetensors. Get it with: hf download a/b");
    put_text("cache/models--a--b/refs/main", "ffff");
    assert_refused(rf_checkpoint_open("a/b", NULL, &checkpoint), "cache at cache. Get it with: hf download a/b");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(the_most_specific_variable_wins),
        scratch_test(expands_a_variable_as_huggingface_hub_does),
        scratch_test(tells_folders_from_hub_names),
        scratch_test(a_broken_download_gets_the_line_to_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
