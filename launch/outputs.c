#include "launch/outputs.h"

#include "base/file.h"

rf_status rf_guard_job(rf_guard *guard, const rf_engine *engine, const rf_input *inputs, int count) {
    RF_TRY(rf_guard_checkpoint(guard, engine->model));
    for (int i = 0; i < count; i++) {
        RF_TRY(rf_guard_input(guard, "--prompt-file", inputs[i].text_file));
        RF_TRY(rf_guard_input(guard, "--ids-file", inputs[i].ids_file));
        RF_TRY(rf_guard_input(guard, "--batch", inputs[i].batch_file));
    }
    return RF_OK;
}

static rf_status check_pair(rf_named_file output, rf_named_file other) {
    if (!output.path || !other.path || !rf_same_file(output.path, other.path)) return RF_OK;
    return rf_refuse("%s and %s both name %s. Give each its own file.", output.flag, other.flag, output.path);
}

rf_status rf_check_apart(const rf_named_file *files, int outputs, int count, const rf_input *inputs, int input_count) {
    for (const rf_named_file *output = files; output < files + outputs; output++) {
        for (const rf_named_file *other = output + 1; other < files + count; other++)
            RF_TRY(check_pair(*output, *other));
        for (int i = 0; i < input_count; i++) {
            RF_TRY(check_pair(*output, (rf_named_file){"--prompt-file", inputs[i].text_file}));
            RF_TRY(check_pair(*output, (rf_named_file){"--ids-file", inputs[i].ids_file}));
            RF_TRY(check_pair(*output, (rf_named_file){"--batch", inputs[i].batch_file}));
        }
    }
    return RF_OK;
}
