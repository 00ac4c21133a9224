/* RoPE's frequencies, from any spelling of its settings. */
#ifndef RF_MODEL_CHECKPOINT_ROPE_H
#define RF_MODEL_CHECKPOINT_ROPE_H

#include "model/checkpoint/config.h"
#include "model/checkpoint/settings.h"

/* Fills config->rope for config->head_dim, and raises config->max_tokens to what the scaling reaches.
 * settings: the whole config.json. spec: NULL, or the text of --rope-scaling. */
rf_status rf_rope_read(rf_settings settings, const char *spec, rf_config *config);

#endif
