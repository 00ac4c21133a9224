/* random:SHAPE models: real shapes with seeded bf16 weights, for benchmarks and tests. */
#ifndef RF_MODEL_CHECKPOINT_RANDOM_MODEL_H
#define RF_MODEL_CHECKPOINT_RANDOM_MODEL_H

#include <stdint.h>

#include "model/checkpoint/config.h"

/* The config.json of a shape such as "llama-3.1-8b". The caller releases *object. */
rf_status rf_random_config(const char *shape, json_t **object);

/* Elements [first, first + count) of a part, as `dtype`. They depend on nothing but the arguments. */
void rf_random_weights(const rf_config *config, int part, int64_t first, int64_t count, rf_dtype dtype, void *to);

#endif
