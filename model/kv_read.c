#include <string.h>
#include <xxhash.h>

#include "base/sizes.h"
#include "base/text.h"
#include "model/kv_file.h"

uint64_t rf_kv_piece_checksum(const void *piece, size_t bytes, int tensor, int head, int position) {
    return XXH3_64bits_withSeed(piece, bytes, (uint64_t)tensor << 48 | (uint64_t)head << 32 | (uint64_t)position);
}

rf_kv_name rf_kv_tensor_name(int tensor) {
    rf_kv_name name;
    snprintf(name.text, sizeof name.text, "layers.%d.%s", tensor / 2, tensor % 2 ? "value" : "key");
    return name;
}

static const char *note(const rf_kv_source *source, const char *key) {
    const char *value = rf_safetensors_metadata(source->file, key);
    return value ? value : "";
}

rf_status rf_kv_check_model(const rf_kv_source *source, const rf_checkpoint *model) {
    if (rf_provenance_check(source->path, source->origin, rf_checkpoint_provenance(model)) == RF_OK) return RF_OK;
    return rf_refuse("%s Use the model that made it, or make it again with --kv-out.", rf_last_error());
}

static rf_status read_metadata(rf_kv_source *source, const rf_checkpoint *model) {
    const char *path = source->path;
    if (strcmp(note(source, "format"), RF_KV_FORMAT) != 0)
        return rf_refuse("%s is not a KV cache: its format is not " RF_KV_FORMAT ". Make one with --kv-out.", path);
    if (strcmp(note(source, "version"), "1") != 0)
        return rf_refuse("%s has version '%s', but this ringfill reads only KV caches of version 1.", path,
                         note(source, "version"));
    source->origin = rf_safetensors_provenance(source->file);
    source->origin.attention = note(source, "attention");
    source->origin.calibration_hash = note(source, "calibration_hash");
    source->chat = strcmp(note(source, "chat"), "open") == 0;
    if (!source->origin.fingerprint) return rf_refuse("%s is damaged: it has no model_fingerprint.", path);
    return rf_kv_check_model(source, model);
}

rf_status rf_kv_open(const char *path, const rf_checkpoint *model, rf_kv_source *source) {
    const rf_config *config = &model->config;
    *source = (rf_kv_source){.path = path, .config = config};
    RF_TRY(rf_safetensors_open(path, &source->file));
    RF_TRY(read_metadata(source, model));

    rf_stored_tensor ids;
    RF_TRY(rf_safetensors_get(source->file, "ids", &ids));
    if (ids.dtype != RF_I32 || ids.axes != 1 || ids.shape[0] < 1 || ids.shape[0] > config->max_tokens)
        return rf_refuse("%s is damaged: ids must be I32, with 1 to %d tokens.", path, config->max_tokens);
    source->tokens = (int)ids.shape[0];
    source->ids = ids.data;

    const int64_t shape[] = {1, config->kv_heads, source->tokens, config->head_dim};
    RF_TRY(RF_NEW(source->tensors, 2 * config->layers));
    for (int index = 0; index < 2 * config->layers; index++) {
        rf_stored_tensor *tensor = &source->tensors[index];
        RF_TRY(rf_safetensors_get(source->file, rf_kv_tensor_name(index).text, tensor));
        if (tensor->dtype == RF_I32 || tensor->axes != 4 || memcmp(tensor->shape, shape, sizeof shape) != 0)
            return rf_refuse("%s is damaged: %s must be floating-point, of shape [1, %d, %d, %d].", path, tensor->name,
                             config->kv_heads, source->tokens, config->head_dim);
    }
    return RF_OK;
}

void rf_kv_close(rf_kv_source *source) {
    rf_safetensors_close(source->file);
    free(source->tensors);
    *source = (rf_kv_source){0};
}

uint64_t rf_kv_identity(const rf_kv_source *source) {
    const char *checksum = note(source, "checksum");
    return XXH64(source->ids, (size_t)source->tokens * sizeof(int32_t), XXH64(checksum, strlen(checksum), 0));
}

static size_t head_bytes(const rf_kv_source *source, int tensor) {
    return (size_t)source->config->head_dim * rf_dtype_bytes(source->tensors[tensor].dtype);
}

static const char *head_at(const rf_kv_source *source, int tensor, int head, int position) {
    const size_t index = (size_t)head * (size_t)source->tokens + (size_t)position;
    return (const char *)source->tensors[tensor].data + index * head_bytes(source, tensor);
}

uint64_t rf_kv_checksum(const rf_kv_source *source, int part, int parts) {
    const int heads = source->config->kv_heads;
    if (!note(source, "checksum")[0]) return 0;
    uint64_t sum = part == 0 ? XXH3_64bits(source->ids, (size_t)source->tokens * sizeof(int32_t)) : 0;
#pragma omp parallel for reduction(+ : sum)
    for (int run = part; run < 2 * source->config->layers * heads; run += parts) {
        const int tensor = run / heads, head = run % heads;
        for (int position = 0; position < source->tokens; position += RF_BLOCK_ROWS) {
            const size_t bytes = (size_t)rf_min(RF_BLOCK_ROWS, source->tokens - position) * head_bytes(source, tensor);
            sum += rf_kv_piece_checksum(head_at(source, tensor, head, position), bytes, tensor, head, position);
        }
    }
    return sum;
}

rf_status rf_kv_verify(const rf_kv_source *source, uint64_t checksum) {
    const char *stored = note(source, "checksum");
    if (!stored[0] || strcmp(stored, rf_hex(checksum).text) == 0) return RF_OK;
    return rf_refuse("%s is damaged: its contents do not match its checksum. Make it again with --kv-out.",
                     source->path);
}

void rf_kv_read(const rf_kv_source *source, int layer, rf_block block, rf_dtype dtype, void *to) {
    const size_t dim = (size_t)source->config->head_dim;
    char *next = to;
    for (int position = block.position; position < block.position + block.rows; position++)
        for (int tensor = 2 * layer; tensor < 2 * layer + 2; tensor++)
            for (int head = 0; head < source->config->kv_heads; head++, next += dim * rf_dtype_bytes(dtype))
                rf_convert(next, dtype, head_at(source, tensor, head, position), source->tensors[tensor].dtype, dim);
}
