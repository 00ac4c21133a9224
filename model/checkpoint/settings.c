#include "model/checkpoint/settings.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"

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
