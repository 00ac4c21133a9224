#include "model/sparse/texts.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "base/sizes.h"
#include "base/text.h"

enum { RUN = 32, MOST_HASHES = 8192, DIGITS = 16 };

static uint64_t hash_of_run(const int32_t *ids) { return XXH3_64bits(ids, RUN * sizeof *ids); }

/* Every run of the texts whose hash is at most this is in the sketch. */
static uint64_t reach(const rf_text_sketch *sketch) {
    return sketch->count < MOST_HASHES ? UINT64_MAX : sketch->hashes[MOST_HASHES - 1];
}

static int compare_hashes(const void *a, const void *b) {
    const uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

rf_status rf_sketch_add(rf_text_sketch *sketch, const int32_t *ids, int64_t count) {
    const uint64_t highest = reach(sketch);
    uint64_t *all = reallocarray(sketch->hashes, (size_t)(sketch->count + count) + 1, sizeof *all);
    if (!all) return rf_fail("out of host memory for the samples' hashes.");
    sketch->hashes = all;

    size_t found = (size_t)sketch->count;
    for (int64_t first = 0; first + RUN <= count; first++) {
        const uint64_t hash = hash_of_run(ids + first);
        if (hash <= highest) all[found++] = hash;
    }
    qsort(all, found, sizeof *all, compare_hashes);

    sketch->count = 0;
    for (size_t i = 0; i < found && sketch->count < MOST_HASHES; i++)
        if (sketch->count == 0 || all[i] != all[sketch->count - 1]) all[sketch->count++] = all[i];
    return RF_OK;
}

double rf_sketch_overlap(const rf_text_sketch *sketch, const int32_t *ids, int64_t count) {
    int64_t judged = 0, seen = 0;
    for (int64_t first = 0; first + RUN <= count && sketch->count > 0; first++) {
        const uint64_t hash = hash_of_run(ids + first);
        if (hash > reach(sketch)) continue;
        judged++;
        if (bsearch(&hash, sketch->hashes, (size_t)sketch->count, sizeof hash, compare_hashes)) seen++;
    }
    return judged > 0 ? (double)seen / (double)judged : NAN;
}

rf_status rf_sketch_print(const rf_text_sketch *sketch, char **text) {
    RF_TRY(RF_NEW(*text, sketch->count * DIGITS + 1));
    for (int i = 0; i < sketch->count; i++)
        memcpy(*text + (ptrdiff_t)i * DIGITS, rf_hex(sketch->hashes[i]).text, DIGITS);
    return RF_OK;
}

rf_status rf_sketch_parse(const char *text, rf_text_sketch *sketch) {
    const size_t bytes = strlen(text);
    if (bytes % DIGITS != 0 || bytes / DIGITS > MOST_HASHES || strspn(text, "0123456789abcdef") != bytes)
        return rf_refuse("its texts are not up to %s hashes of %d hex digits.", rf_grouped(MOST_HASHES).text, DIGITS);
    RF_TRY(RF_NEW(sketch->hashes, bytes / DIGITS));
    for (const char *next = text; *next; next += DIGITS) {
        char digits[DIGITS + 1] = "";
        memcpy(digits, next, DIGITS);
        sketch->hashes[sketch->count++] = strtoull(digits, NULL, 16);
    }
    qsort(sketch->hashes, (size_t)sketch->count, sizeof *sketch->hashes, compare_hashes);
    return RF_OK;
}
