/* The variables that NCCL reads as it starts. */
#ifndef RF_DIST_NCCL_SETTINGS_H
#define RF_DIST_NCCL_SETTINGS_H

#include "dist/world.h"

/* Sets this process's environment, so that all ranks give NCCL the same settings and these suit their hosts. What the
 * user has set stays. Collective. gpu: this rank's model. *note: NULL, or what the user should be told. */
rf_status rf_settle_nccl_variables(rf_world *world, const char *gpu, const char **note);

#endif
