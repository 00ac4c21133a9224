/* --logits-out. */
#include "base/safetensors.h"
#include "base/sizes.h"
#include "model/tokenizer/lists.h"
#include "runtime/run/job.h"

static rf_status write_tensors(const rf_run_job *job, rf_provenance origin) {
    const rf_result *result = job->result;
    rf_stored_tensor *tensors = NULL;
    rf_label *names = NULL;
    RF_TRY(RF_NEW(tensors, 2 * result->request_count));
    rf_status status = RF_NEW(names, 2 * result->request_count);
    int count = 0;
    for (int i = 0; i < result->request_count && names; i++) {
        const rf_request_result *request = &result->requests[i];
        snprintf(names[count].text, sizeof names[count].text, "logits.%d", i);
        tensors[count] = (rf_stored_tensor){names[count].text, RF_F32, 1, {result->vocabulary}, request->logits};
        count++;
        if (!request->logprobs) continue;
        snprintf(names[count].text, sizeof names[count].text, "logprobs.%d", i);
        tensors[count] = (rf_stored_tensor){names[count].text, RF_F32, 1, {request->tokens - 1}, request->logprobs};
        count++;
    }
    const char *const metadata[] = {"format",
                                    "ringfill-logits",
                                    "version",
                                    "1",
                                    "cached_attention",
                                    result->cached_attention,
                                    RF_PROVENANCE_PAIRS(origin),
                                    NULL};
    if (status == RF_OK) status = rf_safetensors_write(job->options->logits_out, tensors, count, metadata);
    free(tensors);
    free(names);
    return status;
}

static rf_status add_word(rf_chars *list, const char *word, char after) {
    RF_TRY(rf_chars_append(list, rf_view_of(word)));
    return RF_PUSH(list, after);
}

/* Where the requests' methods differ, the metadata list each request's. */
rf_status rf_logits_write(const rf_run_job *job) {
    rf_chars attentions = {0}, hashes = {0};
    rf_status status = RF_OK;
    const int listed = job->methods.count > 1 ? job->prompts.count : 1;
    for (int i = 0; i < listed && status == RF_OK; i++) {
        const char after = i + 1 < listed ? ' ' : '\0';
        status = add_word(&attentions, rf_request_method(job, i)->name.text, after);
        if (status == RF_OK) status = add_word(&hashes, rf_request_method(job, i)->hash.text, after);
    }
    rf_provenance origin = rf_checkpoint_provenance(job->engine->model);
    origin.attention = attentions.at;
    origin.calibration_hash = hashes.at;
    if (status == RF_OK) status = write_tensors(job, origin);
    free(attentions.at);
    free(hashes.at);
    return status;
}
