/* Judges a job by its ranks' heartbeats. Pure. */
#ifndef RF_DIST_VERDICT_H
#define RF_DIST_VERDICT_H

#include <stdint.h>

#include "dist/world.h"

typedef struct {
    int64_t waits;  /* that have ended */
    int64_t steps;  /* that have ended on the present ring */
    int32_t source; /* the rank before it on that ring */
    int32_t state;  /* an rf_wait_state; RF_WAIT_OVER outside any wait */
    int32_t last;   /* no heartbeat follows */
} rf_heartbeat;

/* Whether a rank has got anywhere between two heartbeats, or is computing. */
bool rf_is_advancing(const rf_heartbeat *before, const rf_heartbeat *now);

/* Whether any rank waits for NCCL to start. */
bool rf_is_starting(const rf_heartbeat *beats, int ranks);

/* For a job in which all ranks live and none has advanced for `seconds`: fails, naming the link at fault. */
rf_status rf_blame_stall(const rf_heartbeat *beats, const rf_member *members, int ranks, double seconds);

#endif
