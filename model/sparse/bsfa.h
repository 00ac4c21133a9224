#ifndef RF_MODEL_SPARSE_BSFA_H
#define RF_MODEL_SPARSE_BSFA_H

/* Its keys. A `keep` of 0 is yet to be chosen from the calibration's levels. */
enum { RF_BSFA_KEEP, RF_BSFA_SINK };

/* [layers, query heads, query blocks]: each layer's thresholds, at the level that the layer uses. */
#define RF_BSFA_TABLE "bsfa.thresholds"

#endif
