/* What `bench attention` times: dense attention over a whole sequence, and sparse variants of it. */
#ifndef RF_LAUNCH_CLI_BENCH_CASES_H
#define RF_LAUNCH_CLI_BENCH_CASES_H

#include "kernels/problem.h"

typedef enum { RF_BENCH_DENSE, RF_BENCH_GATE, RF_BENCH_LIST, RF_BENCH_PANELS } rf_bench_mode;

typedef struct {
    rf_bench_mode mode;
    double share; /* of the causal tiles that a gate or a list is to keep, the diagonal included */
    int panel;    /* key blocks in each call, as on a ring; or 0 */

    rf_attention call;
    rf_buffer choice;          /* the thresholds or the list */
    rf_tile_counts tiles;      /* as the kernel counted them */
    double operations;         /* of QK^T and PV, on visible pairs alone */
    double error, error_bound; /* against float64, of the sample that comes nearest its bound */
} rf_bench_case;

/* Fills in a case from its first three fields, by running it once. It fails if the output or the count of tiles is
 * wrong. The caller frees `choice`, even after a failure. */
rf_status rf_bench_prepare(rf_problem *problem, rf_bench_case *variant);

#endif
