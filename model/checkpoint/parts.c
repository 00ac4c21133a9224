#include "model/checkpoint/parts.h"

#include <stdio.h>

static rf_part matrix(int rows, int cols) { return (rf_part){RF_MATRIX, rows, cols}; }
static rf_part gain(int width) { return (rf_part){RF_GAIN, 1, width}; }
static rf_part bias(int width) { return (rf_part){RF_BIAS, 1, width}; }
static rf_part only_if(bool present, rf_part part) { return present ? part : (rf_part){RF_ABSENT, 0, 0}; }

rf_part rf_part_at(const rf_config *config, int index) {
    const int hidden = config->hidden, mlp = config->mlp;
    const int q = config->heads * config->head_dim, kv = config->kv_heads * config->head_dim;
    if (index == RF_EMBEDDING) return matrix(config->vocabulary, hidden);
    if (index == RF_HEAD) return only_if(!config->tied, matrix(config->vocabulary, hidden));
    if (index == RF_FINAL_NORM) return gain(hidden);
    const rf_part layer[RF_LAYER_PARTS] = {
        [RF_ATTENTION_NORM] = gain(hidden),
        [RF_MLP_NORM] = gain(hidden),
        [RF_Q_NORM] = only_if(config->qk_norm, gain(config->head_dim)),
        [RF_K_NORM] = only_if(config->qk_norm, gain(config->head_dim)),
        [RF_Q_PROJ] = matrix(q, hidden),
        [RF_Q_PROJ + 1] = only_if(config->qkv_bias, bias(q)),
        [RF_K_PROJ] = matrix(kv, hidden),
        [RF_K_PROJ + 1] = only_if(config->qkv_bias, bias(kv)),
        [RF_V_PROJ] = matrix(kv, hidden),
        [RF_V_PROJ + 1] = only_if(config->qkv_bias, bias(kv)),
        [RF_O_PROJ] = matrix(hidden, q),
        [RF_O_PROJ + 1] = only_if(config->o_bias, bias(hidden)),
        [RF_GATE_PROJ] = matrix(mlp, hidden),
        [RF_GATE_PROJ + 1] = only_if(config->mlp_bias, bias(mlp)),
        [RF_UP_PROJ] = matrix(mlp, hidden),
        [RF_UP_PROJ + 1] = only_if(config->mlp_bias, bias(mlp)),
        [RF_DOWN_PROJ] = matrix(hidden, mlp),
        [RF_DOWN_PROJ + 1] = only_if(config->mlp_bias, bias(hidden)),
    };
    return layer[(index - RF_MODEL_PARTS) % RF_LAYER_PARTS];
}

rf_part_label rf_part_name(int index) {
    static const char *const model[RF_MODEL_PARTS] = {
        [RF_EMBEDDING] = "model.embed_tokens", [RF_HEAD] = "lm_head", [RF_FINAL_NORM] = "model.norm"};
    static const char *const layer[RF_LAYER_PARTS] = {
        [RF_ATTENTION_NORM] = "input_layernorm", [RF_MLP_NORM] = "post_attention_layernorm",
        [RF_Q_NORM] = "self_attn.q_norm",        [RF_K_NORM] = "self_attn.k_norm",
        [RF_Q_PROJ] = "self_attn.q_proj",        [RF_K_PROJ] = "self_attn.k_proj",
        [RF_V_PROJ] = "self_attn.v_proj",        [RF_O_PROJ] = "self_attn.o_proj",
        [RF_GATE_PROJ] = "mlp.gate_proj",        [RF_UP_PROJ] = "mlp.up_proj",
        [RF_DOWN_PROJ] = "mlp.down_proj",
    };
    rf_part_label name;
    if (index < RF_MODEL_PARTS) {
        snprintf(name.text, sizeof name.text, "%s.weight", model[index]);
        return name;
    }
    const int number = (index - RF_MODEL_PARTS) / RF_LAYER_PARTS, part = index - rf_first_part(number);
    const bool is_bias = layer[part] == NULL;
    snprintf(name.text, sizeof name.text, "model.layers.%d.%s.%s", number, layer[part - is_bias],
             is_bias ? "bias" : "weight");
    return name;
}
