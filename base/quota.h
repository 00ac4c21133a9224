/* What the host, and the control groups of a scheduler or a container, allow this process. */
#ifndef RF_BASE_QUOTA_H
#define RF_BASE_QUOTA_H

#include <stdint.h>

/* Bytes that it and the processes beside it could still use, or infinity if that is not known. */
double rf_memory_available(void);

/* Processors' worth of time that it and the processes beside it may use, or infinity. */
double rf_cpus_available(void);

typedef struct {
    double amount;  /* infinity for none */
    uint64_t group; /* that sets it; the processes of a host that have the same one divide it */
} rf_limit;

/* The same, with its group. `root` is put before /proc and /sys, and is "" for the real ones. */
rf_limit rf_cpu_quota(const char *root);

#endif
