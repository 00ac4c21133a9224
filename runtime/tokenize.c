#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "model/checkpoint/hub.h"
#include "runtime/engine.h"

/* A folder that holds only a tokenizer will do, unless the prompt is cut to fit the model. */
static rf_status find_model(const rf_options *options, const rf_truncation *truncation, rf_path *folder,
                            rf_checkpoint **model) {
    if (!options->model) return rf_refuse("name a model with --model.");
    RF_TRY(rf_check_downloaded(options->model, RF_TOKENIZER_FILES));
    const bool fits = truncation->tokens && strcmp(truncation->tokens, "fit") == 0;
    if (!fits && strncmp(options->model, "random:", 7) != 0) return rf_find_model(options->model, folder);
    RF_TRY(rf_checkpoint_open(options->model, options->rope_scaling, model));
    *folder = (*model)->folder;
    return RF_OK;
}

rf_status rf_tokenize(const rf_options *options, const rf_input *input, const rf_truncation *truncation,
                      rf_tokens *tokens) {
    *tokens = (rf_tokens){0};
    rf_path folder;
    rf_checkpoint *model = NULL;
    RF_TRY(find_model(options, truncation, &folder, &model));

    rf_reader reader = {.folder = folder.text,
                        .config = model ? &model->config : NULL,
                        .callbacks = rf_default_callbacks(options->callbacks)};
    rf_prompt prompt = {0};
    const double start = rf_now();
    const rf_status status = rf_read_prompt(&reader, input, truncation, &prompt);
    if (status == RF_OK)
        *tokens = (rf_tokens){prompt.ids, prompt.count, reader.load_seconds, rf_now() - start - reader.load_seconds};
    else
        free(prompt.ids);
    rf_reader_close(&reader);
    if (model) rf_checkpoint_close(model);
    return status;
}
