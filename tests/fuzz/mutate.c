/* A changed byte mostly gives JSON that Jansson refuses, and so never meets our code. This changes a value instead. */
#include <jansson.h>

#include "base/random.h"
#include "tests/fuzz/fuzz.h"

static const char *const odd_values[] = {"null",
                                         "true",
                                         "false",
                                         "[]",
                                         "{}",
                                         "[[]]",
                                         "\"\"",
                                         "\" \"",
                                         "\"\\u0000\"",
                                         "\"1\"",
                                         "0",
                                         "1",
                                         "2",
                                         "-1",
                                         "0.5",
                                         "64",
                                         "128",
                                         "256",
                                         "16777215",
                                         "2147483647",
                                         "2147483648",
                                         "4294967296",
                                         "9223372036854775807",
                                         "1e-320",
                                         "1e-46",
                                         "1e39",
                                         "1e308"};

typedef struct {
    uint64_t seed, draws;
    byte_mutator *mutate_bytes;
} dice;

static size_t roll(dice *d, size_t sides) {
    const uint64_t bits = rf_random_bits(d->seed, d->draws);
    d->draws++;
    return (size_t)(bits % sides);
}

/* A member of an array or of an object. */
typedef struct {
    json_t *holder, *value;
    size_t index;
    const char *key;
} place;

static size_t members(const json_t *value) { return json_array_size(value) + json_object_size(value); }

/* Goes down at random, so that a stage's options come up as often as a vocabulary does. `holder` has members. */
static place pick(dice *d, json_t *holder) {
    place found = {holder, .index = roll(d, members(holder))};
    void *member = json_object_iter(holder);
    for (size_t i = 0; i < found.index; i++) member = json_object_iter_next(holder, member);
    found.key = json_object_iter_key(member);
    found.value = member ? json_object_iter_value(member) : json_array_get(holder, found.index);
    return members(found.value) > 0 && roll(d, 5) > 0 ? pick(d, found.value) : found;
}

/* NULL if the result is not UTF-8. */
static json_t *changed_string(dice *d, const char *text, size_t bytes) {
    uint8_t changed[4096];
    if (bytes > sizeof changed) return NULL;
    memcpy(changed, text, bytes);
    return json_stringn((char *)changed, d->mutate_bytes(changed, bytes, sizeof changed));
}

static json_t *changed_value(dice *d, json_t *root, const json_t *value) {
    if (json_is_string(value) && roll(d, 2))
        return changed_string(d, json_string_value(value), json_string_length(value));
    if (json_is_integer(value) && roll(d, 2)) {
        const uint64_t number = (uint64_t)json_integer_value(value);
        return json_integer((json_int_t)(uint64_t[]){number + 1, number - 1, number * 2, number / 2}[roll(d, 4)]);
    }
    if (roll(d, 2)) return json_deep_copy(pick(d, root).value);
    return json_loads(odd_values[roll(d, RF_COUNT(odd_values))], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static void add_member(dice *d, json_t *root, place beside) {
    if (!beside.key) {
        for (size_t copies = roll(d, 4) ? 1 : roll(d, 40); copies > 0; copies--)
            json_array_insert_new(beside.holder, beside.index, json_deep_copy(beside.value));
        return;
    }
    json_t *key = changed_string(d, beside.key, strlen(beside.key));
    json_object_set_new(beside.holder, json_string_value(key), changed_value(d, root, beside.value));
    json_decref(key);
}

static void change(dice *d, json_t *root) {
    const place at = pick(d, root);
    const size_t way = roll(d, 6);
    if (way == 0)
        add_member(d, root, at);
    else if (way == 1 && at.key)
        json_object_del(at.holder, at.key);
    else if (way == 1)
        json_array_remove(at.holder, at.index);
    else if (at.key)
        json_object_set_new(at.holder, at.key, changed_value(d, root, at.value));
    else
        json_array_set_new(at.holder, at.index, changed_value(d, root, at.value));
}

size_t mutate_json(uint8_t *data, size_t size, size_t capacity, uint64_t seed, byte_mutator *mutate_bytes) {
    dice d = {seed, 0, mutate_bytes};
    rf_view rest = {(char *)data, size}, line = take_line(&rest);
    for (size_t lines = 2; rest.bytes > 0; lines++) {
        const rf_view next = take_line(&rest);
        if (roll(&d, lines) == 0) line = next;
    }
    json_t *root = json_loadb(line.at, line.bytes, JSON_ALLOW_NUL, NULL);
    char *fresh = NULL;
    if (members(root) > 0) {
        change(&d, root);
        fresh = json_dumps(root, JSON_COMPACT);
    }
    json_decref(root);

    const size_t from = (size_t)(line.at - (char *)data), bytes = rf_view_of(fresh).bytes;
    const bool fits = fresh && size - line.bytes + bytes <= capacity;
    if (fits) {
        memmove(data + from + bytes, data + from + line.bytes, size - from - line.bytes);
        memcpy(data + from, fresh, bytes);
    }
    free(fresh);
    return fits ? size - line.bytes + bytes : 0;
}
