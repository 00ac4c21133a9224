/* The floating-point operations of a prefill that scores only the next token. docs/studies.md says which count. */
#ifndef RF_LAUNCH_STUDY_OPERATIONS_H
#define RF_LAUNCH_STUDY_OPERATIONS_H

#include "launch/study/row.h"
#include "model/checkpoint/config.h"

typedef struct {
    double linear;    /* projections, MLP and head */
    double attention; /* if it is dense: half for the scores and half for the values */
    double tiles;     /* that dense attention scores and keeps */
} rf_operations;

rf_operations rf_count_operations(const rf_config *config, int64_t tokens);

/* The prompt for `factor` times as many ranks as get `length` tokens. */
int64_t rf_scaled_tokens(const rf_config *config, rf_scaling scaling, int64_t length, double factor);

#endif
