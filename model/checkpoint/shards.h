/* The safetensors files of a checkpoint, whether it has one or an index of many. */
#ifndef RF_MODEL_CHECKPOINT_SHARDS_H
#define RF_MODEL_CHECKPOINT_SHARDS_H

#include <stdbool.h>

#include "base/json.h"
#include "base/safetensors.h"

typedef struct {
    rf_safetensors **files;
    int count;
    json_t *untaken; /* from each tensor's name to the number of its file */
} rf_shards;

/* `model` is the name that the user gave, for messages. Close the shards after a failure too. */
rf_status rf_shards_open(const char *model, const char *folder, rf_shards *shards);
void rf_shards_close(rf_shards *shards);

/* Whether a tensor is there and not yet taken. */
bool rf_shards_have(const rf_shards *shards, const char *name);

/* Takes a tensor that the shards have. It is valid until they are closed. */
rf_status rf_shards_take(rf_shards *shards, const char *name, rf_stored_tensor *tensor);

#endif
