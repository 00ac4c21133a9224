#include "dist/verdict.h"

bool rf_is_advancing(const rf_heartbeat *before, const rf_heartbeat *now) {
    const bool blocked = now->state != RF_WAIT_OVER && now->state != RF_WAIT_COMPUTING;
    return (!blocked && !now->last) || now->waits != before->waits || now->steps != before->steps;
}

bool rf_is_starting(const rf_heartbeat *beats, int ranks) {
    for (int rank = 0; rank < ranks; rank++)
        if (beats[rank].state == RF_WAIT_STARTING) return true;
    return false;
}

/* The two ends of a dead link stop first, and every other rank gets at least one step further. Of the two, the
 * receiver is the one whose source is as far behind as itself. */
rf_status rf_blame_stall(const rf_heartbeat *beats, const rf_member *members, int ranks, double seconds) {
    if (rf_is_starting(beats, ranks))
        return rf_fail(
            "all ranks live, but NCCL has not started after %g s. Name an interface that joins the hosts in "
            "NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows where it is stuck, and --transport mpi does without it.",
            seconds);
    int to = -1;
    for (int rank = 0; rank < ranks; rank++) {
        const rf_heartbeat *beat = &beats[rank];
        if (beat->state != RF_WAIT_ON_RING) continue;
        if (to < 0 || beat->steps < beats[to].steps ||
            (beat->steps == beats[to].steps && beats[beat->source].steps < beats[beats[to].source].steps))
            to = rank;
    }
    if (to < 0)
        return rf_fail(
            "all ranks live, but have waited for each other for %g s. NCCL_DEBUG=INFO shows whether NCCL is stuck, "
            "and --transport mpi does without it.",
            seconds);
    const int from = beats[to].source;
    return rf_fail("all ranks live, but the link between rank %d on %s and rank %d on %s has been stalled for %g s.",
                   from, members[from].host, to, members[to].host, seconds);
}
