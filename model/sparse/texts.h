/* A sketch of the texts that a calibration saw, by which an evaluation can tell that it judges on the same ones.
 *
 * It holds the least hashes among those of every run of 32 ids. Which runs those are depends on the ids alone, so a
 * text is known again wherever it was cut. */
#ifndef RF_MODEL_SPARSE_TEXTS_H
#define RF_MODEL_SPARSE_TEXTS_H

#include <stdint.h>

#include "base/status.h"

/* Start it zeroed, and free `hashes` after a failure too. */
typedef struct {
    uint64_t *hashes; /* ascending */
    int count;
} rf_text_sketch;

rf_status rf_sketch_add(rf_text_sketch *sketch, const int32_t *ids, int64_t count);

/* An estimate of the share of these ids' runs that the sketched texts have too. NaN if it cannot tell. */
double rf_sketch_overlap(const rf_text_sketch *sketch, const int32_t *ids, int64_t count);

/* As 16 hex digits for each hash. The caller frees *text. */
rf_status rf_sketch_print(const rf_text_sketch *sketch, char **text);
rf_status rf_sketch_parse(const char *text, rf_text_sketch *sketch);

#endif
