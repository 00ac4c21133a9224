/* Typed reads from an object in a config. A key that is absent or null leaves the value as it was, and a value of the
 * wrong type is refused, never replaced by a default. */
#ifndef RF_MODEL_CHECKPOINT_SETTINGS_H
#define RF_MODEL_CHECKPOINT_SETTINGS_H

#include <stdbool.h>

#include "base/json.h"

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

#endif
