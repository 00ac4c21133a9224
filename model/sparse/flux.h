#ifndef RF_MODEL_SPARSE_FLUX_H
#define RF_MODEL_SPARSE_FLUX_H

#include "model/sparse/method.h"

/* What the router reads: the layer's queries before RoPE, averaged over heads and over the first 100 tokens, and the
 * same for the last 100. features: [2 * head dim]. Collective over the ring. */
rf_status rf_flux_features(const rf_method_view *view, float *features);

/* Each selector has a table, [layers, 1, 2 * head dim + RF_FLUX_EXTRAS]. A layer's row holds the weights and the bias
 * that predict the log of its error from the features, and then the mean of that over the samples. */
enum { RF_FLUX_BIAS, RF_FLUX_MEAN, RF_FLUX_EXTRAS };
#define RF_FLUX_TABLE "flux.%s"

#endif
