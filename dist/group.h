/* Small messages among the ranks of one ring. They go point to point, so a ring needs no communicator of its own. */
#ifndef RF_DIST_GROUP_H
#define RF_DIST_GROUP_H

#include "dist/world.h"

typedef struct {
    rf_world *world;
    const int *ranks; /* [ring_size] */
    int ring_size, ring_rank;
} rf_group;

/* All are collective over the group. A failure breaks the world. */

rf_status rf_group_broadcast(const rf_group *group, int root, void *data, size_t bytes);

/* all: [ring_size], at the root alone, whose own place is left as it is. */
rf_status rf_group_gather(const rf_group *group, int root, const void *mine, void *all, size_t bytes_each);

/* Leaves the OR of all ranks' bytes at ring rank 0, so a value that is zero on all ranks but one arrives exactly. */
rf_status rf_group_merge(const rf_group *group, void *data, size_t bytes);

/* The same, and then on every rank. */
rf_status rf_group_share(const rf_group *group, void *data, size_t bytes);

#endif
