/* The cost model: plays a prefill through, panel by panel, with each rank's rates and the ring's slowest link. */
#ifndef RF_SCHEDULER_COST_H
#define RF_SCHEDULER_COST_H

#include "scheduler/layout.h"

typedef struct {
    rf_work work;
    int layers;
    double kv_per_token;   /* of work.per_token, the part that comes before the ring can start */
    double q_per_token;    /* and the part that runs while its first panels travel */
    double head_per_token; /* 0 unless every token is scored; the last layer then runs for the last block alone */
    double row_bytes;      /* that the ring carries for a token */
} rf_job_cost;

typedef struct {
    double bytes_per_second; /* may be infinite */
    double latency;          /* seconds for each step */
} rf_link_rate;

typedef struct {
    double compute, end; /* seconds */
} rf_rank_time;

/* For a pack of one sequence and no cache. capabilities, times: [layout->ring_size]. */
rf_status rf_predict(const rf_layout *layout, const rf_job_cost *cost, const rf_capability *capabilities,
                     rf_link_rate link, rf_rank_time *times);

#endif
