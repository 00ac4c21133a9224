#include "model/checkpoint/config.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "base/text.h"

/* ---- Typed reads ---- */

json_t *rf_setting(rf_settings settings, const char *key) {
    json_t *value = json_object_get(settings.object, key);
    return json_is_null(value) ? NULL : value;
}

static rf_status refuse_value(rf_settings settings, const char *key, const char *wanted) {
    const json_t *value = rf_setting(settings, key);
    if (json_is_number(value))
        return rf_refuse("%s: %s must be %s, not %.15g.", settings.source, key, wanted, json_number_value(value));
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    rf_set_error("%s: %s must be %s, not %.80s.", settings.source, key, wanted, text ? text : "this");
    free(text);
    return RF_BAD_INPUT;
}

rf_status rf_setting_count(rf_settings settings, const char *key, int least, int most, int *value) {
    const json_t *given = rf_setting(settings, key);
    if (!given) return RF_OK;
    const double number = json_number_value(given);
    if (!json_is_number(given) || number != floor(number) || number < least || number > most) {
        char wanted[96];
        snprintf(wanted, sizeof wanted, "a whole number from %s to %s", rf_grouped(least).text, rf_grouped(most).text);
        return refuse_value(settings, key, wanted);
    }
    *value = (int)number;
    return RF_OK;
}

rf_status rf_setting_positive(rf_settings settings, const char *key, double *value) {
    const json_t *given = rf_setting(settings, key);
    if (!given) return RF_OK;
    if (json_number_value(given) <= 0) return refuse_value(settings, key, "a number above zero");
    if (json_number_value(given) < FLT_MIN || json_number_value(given) > FLT_MAX)
        return refuse_value(settings, key, "within the range of float32");
    *value = json_number_value(given);
    return RF_OK;
}

rf_status rf_setting_flag(rf_settings settings, const char *key, bool *value) {
    const json_t *given = rf_setting(settings, key);
    if (!given) return RF_OK;
    if (!json_is_boolean(given)) return refuse_value(settings, key, "true or false");
    *value = json_is_true(given);
    return RF_OK;
}

rf_status rf_setting_word(rf_settings settings, const char *key, const char **value) {
    const json_t *given = rf_setting(settings, key);
    if (!given) return RF_OK;
    if (!rf_json_word(given)) return refuse_value(settings, key, "a string");
    *value = json_string_value(given);
    return RF_OK;
}

rf_status rf_setting_object(rf_settings settings, const char *key, json_t **value) {
    json_t *given = rf_setting(settings, key);
    if (!given) return RF_OK;
    if (!json_is_object(given)) return refuse_value(settings, key, "an object");
    *value = given;
    return RF_OK;
}

/* ---- The config ---- */

/* No product of two sizes overflows, and no width leaves an int. */
enum { MOST_HEADS = 1 << 12, WIDEST = 1 << 20, LARGEST_VOCABULARY = 1 << 24 };

/* How a family differs from the plain Llama block, and which switches in the config it obeys. */
enum {
    QKV_BIAS = 1 << 0,
    QK_NORM = 1 << 1,
    ATTENTION_BIAS_SWITCH = 1 << 2, /* attention_bias */
    MLP_BIAS_SWITCH = 1 << 3,       /* mlp_bias */
    WINDOWS = 1 << 4,               /* sliding_window and layer_types */
    WINDOW_SWITCH = 1 << 5,         /* use_sliding_window and max_window_layers */
};

/* The numbers are transformers' defaults for keys that a config leaves out. Zero means "work it out". */
typedef struct {
    const char *name;
    int traits, vocabulary, mlp, kv_heads, head_dim, positions;
} family;

static const family families[] = {
    {"llama", ATTENTION_BIAS_SWITCH | MLP_BIAS_SWITCH, 32000, 11008, 0, 0, 2048},
    {"mistral", WINDOWS, 32000, 14336, 8, 0, 131072},
    {"ministral", WINDOWS, 32000, 14336, 8, 0, 131072},
    {"qwen2", QKV_BIAS | WINDOWS | WINDOW_SWITCH, 151936, 22016, 32, 0, 32768},
    {"qwen3", QK_NORM | ATTENTION_BIAS_SWITCH | WINDOWS | WINDOW_SWITCH, 151936, 22016, 32, 128, 32768},
};

static rf_status find_family(rf_settings settings, const family **found) {
    const char *name = NULL;
    RF_TRY(rf_setting_word(settings, "model_type", &name));
    if (!name) return rf_refuse("%s has no model_type, so it is not a Hugging Face model's config.", settings.source);
    for (*found = families; *found < families + RF_COUNT(families); ++*found)
        if (strcmp(name, (*found)->name) == 0) return RF_OK;
    rf_set_error("%s: the model_type '%.80s' is not supported. These are: %s", settings.source, name, families[0].name);
    for (size_t i = 1; i < RF_COUNT(families); i++) rf_set_error("%s, %s", rf_last_error(), families[i].name);
    return rf_refuse("%s.", rf_last_error());
}

static rf_status refuse_unsupported(rf_settings settings) {
    static const struct {
        const char *key, *meaning;
    } keys[] = {
        {"quantization_config", "Quantized weights are not supported: use the bf16 or fp16 checkpoint"},
        {"quantization", "Quantized weights are not supported: use the bf16 or fp16 checkpoint"},
        {"compression_config", "Quantized weights are not supported: use the bf16 or fp16 checkpoint"},
        {"per_layer_config", "Layers with settings of their own are not supported"},
        {"transformers_weights", "Weights must be in model.safetensors or model.safetensors.index.json"},
        {"rope_interleaved", "RoPE on adjacent channels is not supported"},
    };
    for (size_t i = 0; i < RF_COUNT(keys); i++) {
        const json_t *value = rf_setting(settings, keys[i].key);
        if (value && !json_is_false(value))
            return rf_refuse("%s sets %s. %s.", settings.source, keys[i].key, keys[i].meaning);
    }
    if (json_object_get(rf_setting(settings, "auto_map"), "AutoModelForCausalLM"))
        return rf_refuse(
            "%s: auto_map names the model's own code, which may compute something else. If it does not, "
            "remove auto_map.",
            settings.source);

    const char *activation = "silu";
    bool causal = true;
    RF_TRY(rf_setting_word(settings, "hidden_act", &activation));
    RF_TRY(rf_setting_flag(settings, "is_causal", &causal));
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return rf_refuse("%s: the hidden_act '%.80s' is not supported, only silu.", settings.source, activation);
    if (!causal) return rf_refuse("%s: is_causal is false, and only causal attention is supported.", settings.source);
    return RF_OK;
}

static bool is_null(rf_settings settings, const char *key) {
    return json_is_null(json_object_get(settings.object, key));
}

static rf_status read_sizes(rf_settings settings, const family *kind, rf_config *config) {
    *config = (rf_config){.layers = 32,
                          .hidden = 4096,
                          .heads = 32,
                          .mlp = kind->mlp,
                          .head_dim = kind->head_dim,
                          .vocabulary = kind->vocabulary,
                          .max_tokens = kind->positions};
    RF_TRY(rf_setting_count(settings, "num_hidden_layers", 1, RF_MAX_LAYERS, &config->layers));
    RF_TRY(rf_setting_count(settings, "hidden_size", 1, WIDEST, &config->hidden));
    RF_TRY(rf_setting_count(settings, "intermediate_size", 1, WIDEST, &config->mlp));
    RF_TRY(rf_setting_count(settings, "vocab_size", 1, LARGEST_VOCABULARY, &config->vocabulary));
    RF_TRY(rf_setting_count(settings, "max_position_embeddings", 1, INT_MAX, &config->max_tokens));
    RF_TRY(rf_setting_count(settings, "num_attention_heads", 1, MOST_HEADS, &config->heads));
    config->kv_heads = kind->kv_heads && !is_null(settings, "num_key_value_heads") ? kind->kv_heads : config->heads;
    RF_TRY(rf_setting_count(settings, "num_key_value_heads", 1, MOST_HEADS, &config->kv_heads));
    if (!config->head_dim) config->head_dim = config->hidden / config->heads;
    RF_TRY(rf_setting_count(settings, "head_dim", 1, WIDEST, &config->head_dim));

    if (config->head_dim != 64 && config->head_dim != 128)
        return rf_refuse("%s: a head_dim of %d is not supported, only 64 and 128.", settings.source, config->head_dim);
    if (config->heads % config->kv_heads != 0)
        return rf_refuse("%s: num_attention_heads (%d) is not a multiple of num_key_value_heads (%d).", settings.source,
                         config->heads, config->kv_heads);
    if (config->hidden % 8 != 0 || config->mlp % 8 != 0)
        return rf_refuse("%s: hidden_size (%d) and intermediate_size (%d) must be multiples of 8.", settings.source,
                         config->hidden, config->mlp);
    return RF_OK;
}

static rf_status read_structure(rf_settings settings, int traits, rf_config *config) {
    double eps = 1e-6;
    RF_TRY(rf_setting_positive(settings, "rms_norm_eps", &eps));
    config->norm_eps = (float)eps;
    RF_TRY(rf_setting_flag(settings, "tie_word_embeddings", &config->tied));
    if (traits & ATTENTION_BIAS_SWITCH) RF_TRY(rf_setting_flag(settings, "attention_bias", &config->o_bias));
    if (traits & MLP_BIAS_SWITCH) RF_TRY(rf_setting_flag(settings, "mlp_bias", &config->mlp_bias));
    config->qkv_bias = config->o_bias || (traits & QKV_BIAS);
    config->qk_norm = traits & QK_NORM;
    return RF_OK;
}

/* layer_types decides where it is given. Otherwise Mistral slides in every layer, and Qwen from max_window_layers. */
static rf_status read_windows(rf_settings settings, int traits, rf_config *config) {
    bool used = !(traits & WINDOW_SWITCH);
    int first = used ? 0 : 28, window = 0;
    if (traits & WINDOW_SWITCH) {
        RF_TRY(rf_setting_flag(settings, "use_sliding_window", &used));
        if (used) RF_TRY(rf_setting_count(settings, "max_window_layers", 0, INT_MAX, &first));
    }
    if (used && !is_null(settings, "sliding_window")) {
        window = 4096;
        RF_TRY(rf_setting_count(settings, "sliding_window", 1, INT_MAX, &window));
    }
    const json_t *types = rf_setting(settings, "layer_types");
    if (!types) {
        for (int layer = first; layer < config->layers; layer++) config->windows[layer] = window;
        return RF_OK;
    }
    if (json_array_size(types) != (size_t)config->layers)
        return rf_refuse("%s: layer_types must list all %d layers.", settings.source, config->layers);
    for (int layer = 0; layer < config->layers; layer++) {
        const char *type = rf_json_word(json_array_get(types, (size_t)layer));
        if (type && strcmp(type, "full_attention") == 0) continue;
        if (!type || strcmp(type, "sliding_attention") != 0)
            return rf_refuse(
                "%s: layer_types holds '%.80s', and only full_attention and sliding_attention are supported.",
                settings.source, type ? type : "a value that is not a string");
        if (!window)
            return rf_refuse("%s: layer_types makes layer %d slide, but %s.", settings.source, layer,
                             used ? "sliding_window is null" : "use_sliding_window is not true");
        config->windows[layer] = window;
    }
    return RF_OK;
}

/* Qwen2.5-1M goes past its trained length by dual chunk attention, which is not supported. */
static rf_status limit_to_one_chunk(rf_settings settings, rf_config *config) {
    rf_settings chunks = {settings.source, NULL};
    int trained = config->max_tokens;
    RF_TRY(rf_setting_object(settings, "dual_chunk_attention_config", &chunks.object));
    RF_TRY(rf_setting_count(chunks, "chunk_size", 1, INT_MAX, &trained));
    config->max_tokens = (int)rf_min(config->max_tokens, trained);
    return RF_OK;
}

rf_status rf_config_read(const char *file, json_t *object, const char *rope_scaling, rf_config *config) {
    const rf_settings settings = {file, object};
    const family *kind = NULL;
    RF_TRY(find_family(settings, &kind));
    RF_TRY(refuse_unsupported(settings));
    RF_TRY(read_sizes(settings, kind, config));
    RF_TRY(read_structure(settings, kind->traits, config));
    if (kind->traits & WINDOWS) RF_TRY(read_windows(settings, kind->traits, config));
    RF_TRY(rf_rope_read(settings, rope_scaling, config));
    return limit_to_one_chunk(settings, config);
}

rf_status rf_check_length(const rf_config *config, const char *name, int64_t cached, int64_t tokens, int generate) {
    /* The last token that is generated needs no position. */
    if (cached + tokens + rf_max(generate - 1, 0) <= config->max_tokens) return RF_OK;
    char after[64] = "", more[64] = "";
    if (cached > 0) snprintf(after, sizeof after, " after %s cached ones", rf_grouped(cached).text);
    if (generate > 1) snprintf(more, sizeof more, " and %s to generate", rf_grouped(generate).text);
    return rf_refuse("%s has %s tokens%s%s, but this model's limit is %s. Cut it with --truncate fit%s.%s", name,
                     rf_grouped(tokens).text, after, more, rf_grouped(config->max_tokens).text,
                     more[0] ? ", or generate fewer" : "", cached > 0 ? "" : " --rope-scaling can raise the limit.");
}
