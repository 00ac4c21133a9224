/* What all the rows of a study share: the model, when it ran, in which job, and with which code. */
#ifndef RF_LAUNCH_STUDY_ORIGIN_H
#define RF_LAUNCH_STUDY_ORIGIN_H

#include "base/text.h"
#include "launch/engine.h"
#include "launch/study/row.h"

typedef struct {
    const rf_checkpoint *model;
    rf_label started;
    char libraries[512];
} rf_origin;

rf_origin rf_origin_now(const rf_engine *engine);

/* A row with those cells filled in. It points into the origin and the engine. The hash of the weights is there once
 * rf_engine_hash_weights has run. */
rf_row rf_origin_row(const rf_engine *engine, const rf_origin *origin);

#endif
