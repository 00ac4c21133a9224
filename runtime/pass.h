/* One pack's way through a ring: the layout, and this rank's route and prefill. */
#ifndef RF_RUNTIME_PASS_H
#define RF_RUNTIME_PASS_H

#include "dist/group.h"
#include "model/batch_plan.h"
#include "model/prefill.h"
#include "runtime/engine.h"

typedef struct {
    rf_sequence lone; /* what rf_pass_open packs */
    rf_pack pack;
    rf_schedule schedule;

    bool in_ring; /* the rest is empty on a rank that sleeps */
    rf_group group;
    rf_capability *capabilities; /* by ring rank */
    rf_route route;              /* as first dealt */
    rf_prefill prefill;
    double seconds; /* this rank's, for the last run */
} rf_pass;

/* Sets the caller's part of a batch plan for the engine's ranks. capabilities: [engine->ring_size], which the batch
 * plan points to. */
rf_batch_plan rf_engine_batch_plan(const rf_engine *engine, rf_outputs outputs, rf_capability *capabilities);

/* Joins a task whose pack and schedule the pass holds, and the memory for it. Not collective. */
rf_status rf_pass_join(rf_engine *engine, const rf_task *task, const rf_sparsity *sparsity, rf_outputs outputs,
                       rf_pass *pass);

/* Collective over the pass's ring. A failure ends the job. */
void rf_pass_forward(rf_engine *engine, rf_pass *pass, const rf_observer *observer);

/* Close a pass after a failure too. */
void rf_pass_close(rf_pass *pass);

/* ---- One prompt on all of the engine's ranks ---- */

/* Refuses a job that their memory cannot hold, on all ranks alike and without communication. */
rf_status rf_pass_fits(rf_engine *engine, int tokens, rf_outputs outputs);

/* Collective. It also loads the weights, if need be. The sparsity must outlive the pass. */
rf_status rf_pass_open(rf_engine *engine, const rf_prompt *prompt, const rf_sparsity *sparsity, rf_outputs outputs,
                       rf_pass *pass);

/* Collective. A failure ends the job. */
rf_status rf_pass_run(rf_engine *engine, rf_pass *pass, const rf_observer *observer);

/* Passes progress on to the engine's callback, from rank 0. */
void rf_report_progress(const rf_engine *engine, const char *task, double done);

#endif
