/* Keeps a job from writing over its own inputs, or one output over another. */
#ifndef RF_LAUNCH_OUTPUTS_H
#define RF_LAUNCH_OUTPUTS_H

#include "launch/engine.h"

/* On rank 0. Tells a guard what every job reads: the model's files, and those of its inputs. */
rf_status rf_guard_job(rf_guard *guard, const rf_engine *engine, const rf_input *inputs, int count);

typedef struct {
    const char *flag, *path; /* the path may be NULL */
} rf_named_file;

/* files: [count], of which the first `outputs` are written and the rest read. */
rf_status rf_check_apart(const rf_named_file *files, int outputs, int count, const rf_input *inputs, int input_count);

#endif
