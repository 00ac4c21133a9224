/* A model's prefill in the scheduler's terms: its operations, its memory, and the layout that follows from them.
 * `run` and `plan` both come here, so a plan is the layout and the memory that a run would have. */
#ifndef RF_MODEL_SCHEDULE_H
#define RF_MODEL_SCHEDULE_H

#include "model/workspace.h"
#include "scheduler/layout.h"

/* A layer's operations. Where layers have different windows, the widest stands for all. */
rf_work rf_layer_work(const rf_config *config);

typedef struct {
    const rf_config *config;
    rf_dtype dtype; /* the devices' */
    const rf_pack *pack;
    int ring_size;
    rf_outputs outputs;
    rf_layout_kind layout;
} rf_job;

/* Attention's work, as a share of dense attention's, from the shares of tiles scored and kept. */
static inline double rf_attention_work(double scored, double kept) { return (scored + kept) / 2; }

rf_job_cost rf_cost_of(const rf_job *job, double attention_work);

/* The capacity that so much free memory leaves beside the weights. A 32nd is held back for the libraries' own use. */
static inline double rf_capacity(double free_bytes, double weight_bytes) { return free_bytes * 31 / 32 - weight_bytes; }

typedef struct {
    rf_layout layout;
    rf_workspace_shape *shapes; /* [ring_size] */
} rf_schedule;

/* capabilities: [ring_size]. It makes a schedule even for a job that does not fit. Free it after a failure too. */
rf_status rf_schedule_make(const rf_job *job, const rf_capability *capabilities, rf_schedule *schedule);
void rf_schedule_free(rf_schedule *schedule);

/* Refuses a schedule that does not fit, and says how many ranks would do. */
rf_status rf_schedule_check(const rf_job *job, const rf_capability *capabilities, const rf_schedule *schedule);

/* How many blocks a rank can own, of at most shape.blocks. The shape's own counts are not read. */
int rf_most_blocks(const rf_config *config, rf_workspace_shape shape, double capacity);

size_t rf_workspace_bytes(const rf_config *config, const rf_workspace_shape *shape);

#endif
