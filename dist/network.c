#include "dist/network.h"

#include <dirent.h>
#include <glob.h>
#include <limits.h>
#include <linux/tcp.h>
#include <math.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/statvfs.h>

/* The number that starts a file, as in "4: ACTIVE" or "200 Gb/sec (4X HDR)"; 0 if there is none. */
static double port_attribute(const char *port, const char *name) {
    char path[PATH_MAX], line[64] = "";
    snprintf(path, sizeof path, "%s/%s", port, name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    const double value = fgets(line, sizeof line, file) ? strtod(line, NULL) : 0;
    fclose(file);
    return value;
}

static void count_rdma_ports(rf_host_network *host) {
    enum { ACTIVE = 4 };
    glob_t ports;
    if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports) != 0) return;
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        if (port_attribute(ports.gl_pathv[i], "state") != ACTIVE) continue;
        host->rdma_ports++;
        host->rdma_gigabits += port_attribute(ports.gl_pathv[i], "rate");
    }
    globfree(&ports);
}

rf_host_network rf_read_host_network(void) {
    rf_host_network host = {.locked_bytes = INFINITY};
    count_rdma_ports(&host);

    struct statvfs shared;
    if (statvfs("/dev/shm", &shared) == 0) host.shared_bytes = (double)shared.f_bavail * (double)shared.f_frsize;

    struct rlimit locked;
    if (getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY)
        host.locked_bytes = (double)locked.rlim_cur;
    return host;
}

uint64_t rf_tcp_bytes_received(void) {
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors) return 0;
    uint64_t bytes = 0;
    for (const struct dirent *entry = readdir(descriptors); entry; entry = readdir(descriptors)) {
        if (entry->d_name[0] == '.') continue;
        struct tcp_info info = {0};
        socklen_t size = sizeof info;
        if (getsockopt((int)strtol(entry->d_name, NULL, 10), IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
            bytes += info.tcpi_bytes_received;
    }
    closedir(descriptors);
    return bytes;
}

/* However MPI routes a broadcast, every byte of it enters each host at least once. */
rf_status rf_mpi_uses_tcp(rf_world *world, bool *tcp) {
    static char message[1 << 20]; /* MPI may still write to it after a failure */
    int64_t received = -(int64_t)rf_tcp_bytes_received();
    RF_TRY(rf_barrier(world));
    RF_TRY(rf_broadcast(world, 0, message, sizeof message));
    received += (int64_t)rf_tcp_bytes_received();
    RF_TRY(rf_all_sum(world, &received, 1, MPI_INT64_T));
    *tcp = received >= (int64_t)sizeof message;
    return RF_OK;
}
