/* The mixes that a tuned layer may take. */
#ifndef RF_CALIB_CANDIDATES_H
#define RF_CALIB_CANDIDATES_H

#include "model/sparse/calibration.h"

enum { RF_MOST_CANDIDATES = 48 };

/* Returns how many. The first is dense, and those with one selector stand together. */
int rf_list_candidates(const rf_calibration *calibration, rf_sparsity_name specs[RF_MOST_CANDIDATES]);

#endif
