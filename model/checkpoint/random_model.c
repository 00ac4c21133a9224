#include "model/checkpoint/random_model.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/random.h"
#include "base/sizes.h"
#include "model/checkpoint/parts.h"

typedef struct {
    const char *name, *family;
    int layers, hidden, mlp, heads, kv_heads, head_dim, vocabulary, positions;
    double eps, theta, llama3_factor;
    bool tied;
} model_shape;

static const model_shape shapes[] = {
    {"llama-3.1-8b", "llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 1e-5, 5e5, 8, false},
    {"llama-3.1-70b", "llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072, 1e-5, 5e5, 8, false},
    {"llama-3.2-1b", "llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 1e-5, 5e5, 32, true},
    {"llama-3.2-3b", "llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, 1e-5, 5e5, 32, true},
    {"mistral-7b", "mistral", 32, 4096, 14336, 32, 8, 128, 32768, 32768, 1e-5, 1e6, 0, false},
    {"qwen2.5-0.5b", "qwen2", 24, 896, 4864, 14, 2, 64, 151936, 32768, 1e-6, 1e6, 0, true},
    {"qwen2.5-7b", "qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 131072, 1e-6, 1e6, 0, false},
    {"qwen3-0.6b", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e-6, 1e6, 0, true},
    {"qwen3-8b", "qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, 1e-6, 1e6, 0, false},
    {"smollm2-135m", "llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e-5, 1e5, 0, true},
    {"tiny", "llama", 2, 128, 256, 2, 1, 64, 512, 1 << 20, 1e-5, 1e6, 0, false},
};

static json_t *config_of(const model_shape *shape) {
    json_t *scaling =
        shape->llama3_factor == 0
            ? json_null()
            : json_pack("{ss sf si si si}", "rope_type", "llama3", "factor", shape->llama3_factor, "low_freq_factor", 1,
                        "high_freq_factor", 4, "original_max_position_embeddings", 8192);
    return json_pack("{ss si si si si si si si si sf sf so sb sn}", "model_type", shape->family, "num_hidden_layers",
                     shape->layers, "hidden_size", shape->hidden, "intermediate_size", shape->mlp,
                     "num_attention_heads", shape->heads, "num_key_value_heads", shape->kv_heads, "head_dim",
                     shape->head_dim, "vocab_size", shape->vocabulary, "max_position_embeddings", shape->positions,
                     "rms_norm_eps", shape->eps, "rope_theta", shape->theta, "rope_scaling", scaling,
                     "tie_word_embeddings", shape->tied, "sliding_window");
}

rf_status rf_random_config(const char *shape, json_t **object) {
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        if (strcasecmp(shape, shapes[i].name) != 0) continue;
        *object = config_of(&shapes[i]);
        return *object ? RF_OK : rf_fail("out of host memory for the config of random:%s.", shape);
    }
    rf_set_error("there is no model random:%.80s. The shapes are %s", shape, shapes[0].name);
    for (size_t i = 1; i < RF_COUNT(shapes); i++) rf_set_error("%s, %s", rf_last_error(), shapes[i].name);
    return rf_refuse("%s.", rf_last_error());
}

/* A matrix keeps the variance of its input. The vectors' spread is a power of two, so that a compiler that fuses the
 * multiply and the add gets the same bits. */
void rf_random_weights(const rf_config *config, int part, int64_t first, int64_t count, rf_dtype dtype, void *to) {
    enum { BATCH = 1024 };
    const rf_part shape = rf_part_at(config, part);
    const float mean = shape.kind == RF_GAIN ? 1 : 0;
    const float spread = shape.kind == RF_MATRIX ? 1 / sqrtf((float)shape.cols) : 0.125F;
    float exact[BATCH];
    uint16_t rounded[BATCH];
    for (int64_t done = 0; done < count; done += BATCH) {
        const size_t batch = (size_t)rf_min(BATCH, count - done);
        for (size_t i = 0; i < batch; i++)
            exact[i] = mean + spread * rf_random_normal((uint64_t)part, (uint64_t)(first + done) + i);
        rf_convert(rounded, RF_BF16, exact, RF_F32, batch);
        rf_convert((char *)to + (size_t)done * rf_dtype_bytes(dtype), dtype, rounded, RF_BF16, batch);
    }
}
