/* The task files of `eval tasks`. */
#include <math.h>

#include "calib/eval/task_file.h"
#include "tests/fuzz/fuzz.h"

static void check_names(const char *path) {
    for (int format = RF_LONGBENCH; format <= RF_PLAIN_ROWS; format++) {
        rf_task_file file = {.path = path, .format = (rf_task_format)format};
        if (rf_task_find_name(&file, NULL) == RF_OK)
            MUST(file.name[0] && file.name[0] != '.' && !strchr(file.name, '/'));
        rf_ruler_rules(file.name);
    }
}

/* A path, a template for both LongBenches, and the file. Each question fits the model, and any answer has a score. */
rf_status fuzz_tasks(rf_view input) {
    static const rf_config config = {.vocabulary = 2100, .max_tokens = 200};
    static const rf_eval_options options = {.generate = 8, .truncation.tokens = "fit"};
    static rf_reader reader = {.folder = "smollm2", .config = &config};
    MUST(rf_reader_find_tokenizer(&reader) == RF_OK);

    const rf_view first = take_line(&input), second = take_line(&input);
    char *path = strndup(first.at, first.bytes);
    check_names(path);
    free(path);

    json_t *template = json_stringn(second.at, second.bytes);
    if (!template) return rf_refuse("the template is not UTF-8.");
    rf_task_setting setting = {&options, &reader, .templates = json_pack("{sO so}", "trec", template, "nq", template)};
    setting.choice_template = strdup(json_string_value(template));
    put_file("qa.jsonl", input);
    rf_task_file file;
    const rf_status status = rf_task_file_read(&setting, "qa.jsonl", &file);
    for (int i = 0; status == RF_OK && i < file.count; i++) {
        double score = NAN;
        MUST(file.questions[i].tokens > 0 && file.questions[i].tokens + options.generate <= config.max_tokens);
        MUST(rf_task_score(&file, i, setting.choice_template, &score) == RF_OK && score >= 0 && score <= 1);
    }
    rf_task_file_free(&file);
    rf_task_setting_close(&setting);
    return status;
}
