/* How much there is to compute, and how fast a rank computes it. */
#ifndef RF_SCHEDULER_WORK_H
#define RF_SCHEDULER_WORK_H

#include <stdint.h>

#include "base/blocks.h"

/* One layer's floating-point operations. */
typedef struct {
    double per_token; /* projections and MLP */
    double per_pair;  /* attention, for a query and a key that it sees, over all heads */
    int window;       /* as in rf_attention */
} rf_work;

/* What a rank can do and hold. */
typedef struct {
    double attention, projection; /* operations per second; a layout needs only their proportions */
    double capacity;              /* bytes left beside the weights; negative if even they do not fit */
} rf_capability;

/* Pairs of a query in [first, first + rows) and a key that it sees. */
int64_t rf_visible_pairs(int64_t first, int64_t rows, int window);

/* One head's tiles that hold a visible pair: for a block of queries, and for a whole sequence. */
int64_t rf_block_tiles(rf_block queries, int window);
int64_t rf_causal_tiles(int64_t tokens, int window);

/* One layer's time for a block of queries. */
double rf_block_seconds(const rf_work *work, const rf_capability *capability, rf_block block);

#endif
