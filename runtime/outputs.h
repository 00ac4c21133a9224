/* What a job's outputs must keep clear of, whatever its command. */
#ifndef RF_RUNTIME_OUTPUTS_H
#define RF_RUNTIME_OUTPUTS_H

#include "runtime/engine.h"

/* On rank 0. Tells a guard what every job reads: the model's files, and those of its inputs. */
rf_status rf_guard_job(rf_guard *guard, const rf_engine *engine, const rf_input *inputs, int count);

#endif
