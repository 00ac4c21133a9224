/* The batch planner's cost model: a task's time in closed form, from sums over its items and over its ranks. */
#ifndef RF_SCHEDULER_BATCH_TIME_H
#define RF_SCHEDULER_BATCH_TIME_H

#include "scheduler/batch.h"

/* fmin and fmax are calls into libm, for the sake of NaN. */
static inline double rf_lesser(double a, double b) { return a < b ? a : b; }
static inline double rf_greater(double a, double b) { return a > b ? a : b; }

/* Items, added up. */
typedef struct {
    int64_t requests, blocks;
    int64_t computed; /* blocks that are not cached */
    double tokens, pairs;
    double block_tokens, block_pairs; /* of the heaviest block */
} rf_batch_load;

/* Neighbouring ranks, added up. */
typedef struct {
    int first, ring_size;
    int64_t capacity;             /* blocks */
    double attention, projection; /* summed */
    double fastest, slowest;      /* in projections */
    double fastest_attention;
    double first_full; /* the least of a rank's blocks over its projection rate */
} rf_batch_ring;

rf_batch_load rf_batch_load_of(const rf_batch *batch, int item);
rf_batch_load rf_batch_load_join(const rf_batch_load *a, const rf_batch_load *b);

rf_batch_ring rf_batch_ring_at(const rf_batch *batch, int first, int ring_size);
/* Takes in the next rank. */
void rf_batch_ring_widen(const rf_batch *batch, rf_batch_ring *ring);

double rf_batch_seconds(const rf_batch *batch, const rf_batch_load *load, const rf_batch_ring *ring);

/* The same for work that divides perfectly, over free links. */
double rf_batch_ideal_seconds(const rf_batch *batch, const rf_batch_load *load, const rf_batch_ring *ring);

#endif
