#include "runtime/outputs.h"

rf_status rf_guard_job(rf_guard *guard, const rf_engine *engine, const rf_input *inputs, int count) {
    RF_TRY(rf_guard_checkpoint(guard, engine->model));
    for (int i = 0; i < count; i++) {
        RF_TRY(rf_guard_input(guard, "--prompt-file", inputs[i].text_file));
        RF_TRY(rf_guard_input(guard, "--ids-file", inputs[i].ids_file));
        RF_TRY(rf_guard_input(guard, "--batch", inputs[i].batch_file));
    }
    return RF_OK;
}
