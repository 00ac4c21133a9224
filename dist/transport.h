/* A way to gather a panel round a ring: in ranks - 1 steps, each a send to the next rank and a receive from the one
 * before. A ring is only an order of some of the world's ranks, so one transport serves any number of rings in turn. */
#ifndef RF_DIST_TRANSPORT_H
#define RF_DIST_TRANSPORT_H

#include "base/text.h"
#include "dist/world.h"
#include "kernels/device.h"
#include "scheduler/route.h"

typedef struct {
    int ring_size, ring_rank;
    int previous, next; /* ranks */
} rf_neighbours;

typedef struct {
    int slot; /* below RF_PANELS_IN_FLIGHT */
    char *panel;
    const char *own;   /* this rank's share, which the transfer queue may read */
    const int *starts; /* as in rf_panel */
    size_t row_bytes;  /* a multiple of 4 */
    rf_event *vacated; /* the panel's buffer may be written after this */
    rf_event *ready;   /* for the transport to record once it is full */
} rf_gather;

typedef struct {
    size_t offset, bytes;
} rf_share;

/* The share that began `behind` ranks before this one. Step s sends share s and receives share s + 1. */
static inline rf_share rf_share_from(const rf_neighbours *neighbours, const rf_gather *gather, int behind) {
    const int *start =
        gather->starts + (neighbours->ring_rank + neighbours->ring_size - behind) % neighbours->ring_size;
    return (rf_share){(size_t)start[0] * gather->row_bytes, (size_t)(start[1] - start[0]) * gather->row_bytes};
}

typedef struct rf_transport rf_transport;

typedef struct {
    const char *name;
    /* Joins a ring whose panels have at most so many bytes. Nothing is in flight. */
    rf_status (*join)(rf_transport *transport, size_t panel_bytes);
    /* Gathers start in the same order on every rank, and finish in that order. By the end of `finish`, gather->ready
     * has been recorded on the transfer queue. The gather stays in place in between. */
    rf_status (*start)(rf_transport *transport, const rf_gather *gather);
    rf_status (*finish)(rf_transport *transport, const rf_gather *gather);
    /* Called while the host waits for the device. Fails if a transfer has. */
    rf_status (*check)(rf_transport *transport);
    /* Collective, unless the world is broken: then it only stops what is in flight. */
    void (*close)(rf_transport *transport);
} rf_transport_ops;

struct rf_transport {
    const rf_transport_ops *ops;
    rf_world *world;
    rf_device *device;
    rf_neighbours neighbours; /* set before `join` */
};

/* Both are collective. Close a transport that is not NULL after a failure too. */
rf_status rf_mpi_transport_open(rf_world *world, rf_device *device, rf_transport **transport);
rf_status rf_nccl_transport_open(rf_world *world, rf_device *device, rf_transport **transport);

/* Of the library that was loaded, as in 2.28.9; empty in a build without it. */
rf_label rf_nccl_version(void);

/* Sets this process's environment, so that all ranks give NCCL the same settings and these suit their hosts. What the
 * user has set stays. Collective. gpu: this rank's model. *note: NULL, or what the user should be told. */
rf_status rf_settle_nccl_variables(rf_world *world, const char *gpu, const char **note);

#endif
