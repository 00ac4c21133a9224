/* What the command line needs of a run, beside rf_run. */
#ifndef RF_LAUNCH_RUN_RUN_H
#define RF_LAUNCH_RUN_RUN_H

#include "ringfill.h"

/* Collective. Refuses what rf_run would, but for what takes the ranks' memory or a reading of the weights or a cache to
 * know. It makes no file: at most a batch's folder for --kv-out. */
rf_status rf_run_check(rf_engine *engine, const rf_run_options *options, int *requests, int64_t *tokens);

#endif
