/* What a task is called, from its file's path. The name chooses the metric, and labels the rows and the predictions. */
#include <ctype.h>

#include "base/file.h"
#include "base/text.h"
#include "calib/eval/task_file.h"
#include "model/tokenizer/unicode.h"
#include "runtime/input/prompt.h"

/* The first part of a path. That of a file loses its extension, which the .4k of niah.4k is not. */
static rf_view first_part(const char *path) {
    const char *slash = strchr(path, '/'), *dot = strrchr(path, '.');
    if (slash) return (rf_view){path, (size_t)(slash - path)};
    return dot && isalpha((unsigned char)dot[1]) ? (rf_view){path, (size_t)(dot - path)} : rf_view_of(path);
}

static bool is_separator(char c) { return c == '_' || c == '-' || c == '.' || c == ' '; }

static bool next_word(rf_view *text, rf_view *word) {
    size_t from = 0;
    while (from < text->bytes && is_separator(text->at[from])) from++;
    size_t to = from;
    while (to < text->bytes && !is_separator(text->at[to])) to++;
    *word = rf_view_part(*text, from, to);
    *text = rf_view_part(*text, to, text->bytes);
    return to > from;
}

static bool is_length(rf_view word) { return isdigit((unsigned char)word.at[0]); }

/* As validation_4096 does not. */
static bool names_a_task(rf_view part) {
    static const char *const splits[] = {"validation", "val", "test", "train", "dev", "data"};
    for (rf_view word; next_word(&part, &word);) {
        bool known = is_length(word);
        for (size_t i = 0; i < RF_COUNT(splits); i++) known = known || rf_view_is(word, splits[i]);
        if (!known) return true;
    }
    return false;
}

static rf_status extend_name(rf_task_file *file, const char *separator, rf_view more) {
    const size_t used = strlen(file->name), capacity = sizeof file->name - used;
    if (snprintf(file->name + used, capacity, "%s%.*s", separator, RF_SHOWN(more)) < (int)capacity) return RF_OK;
    return rf_refuse("the task's name is longer than %zu bytes. Give its file a shorter one.", sizeof file->name - 1);
}

/* RULER keeps a task in NAME/validation.jsonl. Lengths on the way down from NAME join it. */
static rf_status name_by_folder(rf_task_file *file, rf_view stem) {
    rf_path given, folder;
    RF_TRY(rf_path_format(&given, "%.*s.", (int)(stem.at - file->path), file->path));
    if (!realpath(given.text, folder.text)) return extend_name(file, "", stem);
    const char *part = strrchr(folder.text, '/');
    while (part > folder.text && !names_a_task((rf_view){part + 1, strcspn(part + 1, "/")}))
        part = memrchr(folder.text, '/', (size_t)(part - folder.text));
    const rf_view name = {part + 1, strcspn(part + 1, "/")};
    if (!names_a_task(name)) return extend_name(file, "", stem);
    RF_TRY(extend_name(file, "", name));

    RF_TRY(rf_path_format(&given, "%s/%.*s", name.at + name.bytes, RF_SHOWN(stem)));
    for (char *c = given.text; (c = strchr(c, '/'));) *c = '_';
    rf_view word;
    for (rf_view rest = rf_view_of(given.text); next_word(&rest, &word);)
        if (is_length(word)) RF_TRY(extend_name(file, "_", word));
    return RF_OK;
}

/* LongBench-E adds _e to the name under which a task is scored. */
static rf_view without_e(rf_view name) {
    return rf_view_ends(name, rf_view_of("_e")) ? rf_view_part(name, 0, name.bytes - 2) : name;
}

/* LongBench's scorer reads a file's name up to the first dot. */
static rf_status name_as_longbench(rf_task_file *file, rf_view stem, const char *dataset) {
    const size_t dot = (size_t)rf_min((int64_t)strcspn(stem.at, "."), (int64_t)stem.bytes);
    const rf_view of_file = without_e(rf_view_part(stem, 0, dot));
    RF_TRY(extend_name(file, "", dataset ? without_e(rf_view_of(dataset)) : of_file));
    return rf_view_is(of_file, file->name) ? extend_name(file, "", rf_view_part(stem, dot, stem.bytes)) : RF_OK;
}

static rf_status check_name(const char *name) {
    const rf_view text = rf_view_of(name);
    const bool prints = rf_valid_bytes(text) == text.bytes && strcmp(rf_shown_id(name).text, name) == 0;
    if (prints && name[0] && name[0] != '.' && !strchr(name, '/') && strcmp(name, "all") != 0) return RF_OK;
    return rf_refuse("'%s' cannot name a task. Call the file, or its \"dataset\", by letters, digits, _ and -.",
                     rf_shown_id(name).text);
}

rf_status rf_task_find_name(rf_task_file *file, const json_t *first) {
    const rf_view stem = first_part(basename(file->path));
    if (file->format == RF_LONGBENCH)
        RF_TRY(name_as_longbench(file, stem, json_string_value(json_object_get(first, "dataset"))));
    else if (file->format == RF_RULER && !names_a_task(stem))
        RF_TRY(name_by_folder(file, stem));
    else if (file->format == RF_LONGBENCH_V2 && !names_a_task(stem))
        RF_TRY(extend_name(file, "", rf_view_of("longbench_v2")));
    else
        RF_TRY(extend_name(file, "", stem));
    return check_name(file->name);
}

/* The length of the folders with which both paths start. */
static size_t shared_folders(const char *a, const char *b) {
    size_t shared = 0;
    for (size_t i = 0; a[i] && a[i] == b[i]; i++)
        if (a[i] == '/') shared = i + 1;
    return shared;
}

/* Among the files that have the first one's name. */
static rf_status tell_from_first(rf_task_file *files, int count) {
    const rf_task_file first = files[0];
    size_t shared = SIZE_MAX;
    for (int i = 1; i < count; i++) {
        if (strcmp(files[i].name, first.name) != 0) continue;
        const size_t folders = shared_folders(first.path, files[i].path);
        if (folders < shared) shared = folders;
    }
    for (int i = 0; i < count && shared != SIZE_MAX; i++) {
        if (strcmp(files[i].name, first.name) != 0) continue;
        RF_TRY(extend_name(&files[i], ".", first_part(files[i].path + shared)));
        RF_TRY(check_name(files[i].name));
    }
    return RF_OK;
}

rf_status rf_task_tell_apart(rf_task_file *files, int count) {
    for (int i = 0; i < count; i++)
        for (int other = 0; other < i; other++)
            if (rf_same_file(files[other].path, files[i].path))
                return rf_refuse("%s and %s both hold the task %s: they are one file. Give it once.", files[other].path,
                                 files[i].path, files[i].name);
    for (int i = 0; i < count; i++) RF_TRY(tell_from_first(files + i, count - i));
    for (int i = 0; i < count; i++)
        for (int other = 0; other < i; other++)
            if (strcmp(files[other].name, files[i].name) == 0)
                return rf_refuse("%s and %s both hold the task %s. Rename one of them.", files[other].path,
                                 files[i].path, files[i].name);
    return RF_OK;
}
