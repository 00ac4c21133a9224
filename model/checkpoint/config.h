/* A model's shape and rules, read from Hugging Face's config.json. */
#ifndef RF_MODEL_CHECKPOINT_CONFIG_H
#define RF_MODEL_CHECKPOINT_CONFIG_H

#include <stdbool.h>
#include <stdint.h>

#include "base/dtype.h"
#include "base/json.h"
#include "base/status.h"

enum { RF_MAX_LAYERS = 256, RF_MAX_HEAD_DIM = 128 };

/* Every kind of RoPE scaling comes down to these. */
typedef struct {
    double frequencies[RF_MAX_HEAD_DIM / 2]; /* radians per position */
    double gain;                             /* multiplies both cosine and sine */
} rf_rope;

typedef struct {
    int layers, hidden, mlp, heads, kv_heads, head_dim, vocabulary;
    int max_tokens; /* the longest prompt, RoPE scaling included */
    float norm_eps;
    rf_rope rope;
    int windows[RF_MAX_LAYERS]; /* each layer's sliding window in tokens, or 0 */
    bool qkv_bias, o_bias, mlp_bias, qk_norm;
    bool tied; /* the embedding is also the output head */
} rf_config;

/* Reads the object of a config.json that `file` stands for in messages.
 * rope_scaling: NULL, or a spec that overrides the config's. */
rf_status rf_config_read(const char *file, json_t *object, const char *rope_scaling, rf_config *config);

/* Refuses a sequence that would pass config->max_tokens: `tokens` after `cached` ones, and then `generate` more. `name`
 * stands for it in the message. */
rf_status rf_check_length(const rf_config *config, const char *name, int64_t cached, int64_t tokens, int generate);

/* ---- Typed reads from an object in a config. A key that is absent or null leaves the value as it was, and a value of
 * the wrong type is refused, never replaced by a default. ---- */

typedef struct {
    const char *source; /* names the object in messages */
    json_t *object;
} rf_settings;

/* NULL where the key is absent or null. */
json_t *rf_setting(rf_settings settings, const char *key);

rf_status rf_setting_count(rf_settings settings, const char *key, int least, int most, int *value);
rf_status rf_setting_positive(rf_settings settings, const char *key, double *value);
rf_status rf_setting_flag(rf_settings settings, const char *key, bool *value);
rf_status rf_setting_word(rf_settings settings, const char *key, const char **value);
rf_status rf_setting_object(rf_settings settings, const char *key, json_t **value);

/* ---- RoPE's frequencies, from any spelling of its settings ---- */

/* Fills config->rope for config->head_dim, and raises config->max_tokens to what the scaling reaches.
 * settings: the whole config.json. spec: NULL, or the text of --rope-scaling. */
rf_status rf_rope_read(rf_settings settings, const char *spec, rf_config *config);

#endif
