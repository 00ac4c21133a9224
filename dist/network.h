/* What a host offers NCCL and MPI, and what they have taken. */
#ifndef RF_DIST_NETWORK_H
#define RF_DIST_NETWORK_H

#include <stdint.h>

#include "dist/world.h"

typedef struct {
    int rdma_ports;       /* of InfiniBand or RoCE, and active */
    double rdma_gigabits; /* their rates, summed */
    double shared_bytes;  /* free in /dev/shm */
    double locked_bytes;  /* that this process may lock; infinity for no limit */
} rf_host_network;

rf_host_network rf_read_host_network(void);

/* What this process has received on all of its open TCP connections. No library says whether it has fallen back to
 * TCP, but the count before and after a message does. */
uint64_t rf_tcp_bytes_received(void);

/* Whether MPI reaches any rank over TCP. Collective. */
rf_status rf_mpi_uses_tcp(rf_world *world, bool *tcp);

#endif
