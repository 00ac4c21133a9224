/* A layer's traffic with no compute: rows go round the engine's present ring in the panels that a prefill would use. */
#ifndef RF_LAUNCH_STUDY_TRAFFIC_H
#define RF_LAUNCH_STUDY_TRAFFIC_H

#include "runtime/engine.h"

typedef struct {
    int tokens, repeats;
    int row_bytes; /* a multiple of 8 */

    /* Set by rf_time_traffic, for one pass. */
    double message_bytes, bytes_per_rank; /* means, of a step's send and of all that a rank sends */
    double seconds;                       /* the median of the slowest rank's */
    int64_t wrong_words;                  /* of 8 bytes, on all ranks, in a pass before the timed ones and one after */
} rf_traffic;

/* Collective. */
rf_status rf_time_traffic(rf_engine *engine, rf_traffic *traffic);

#endif
