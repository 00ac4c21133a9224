/* Fits BSFA's thresholds to the tile scores of dense prefills.
 *
 * For one sample, layer, head and query block, the threshold of level k lies midway between the k-th and the (k+1)-th
 * largest score below the diagonal, and is -infinity where there are no more than k. The calibration is the mean over
 * the samples that reach the block. The sums are in float64 and in the samples' order, whatever the ranks. */
#ifndef RF_CALIB_FIT_H
#define RF_CALIB_FIT_H

#include "model/prefill.h"
#include "model/sparse/calibration.h"

typedef struct {
    rf_calibration result; /* its thresholds are set by rf_fit_finish */
    double *sums;          /* shaped like them */
    int *samples;          /* [blocks]: those that reach each */
    int threads;
} rf_fit;

static inline size_t rf_fit_values(const rf_fit *fit) {
    return (size_t)fit->result.levels * rf_level_values(&fit->result);
}

/* keep: ascending. length: of the longest sample. Free the fit after a failure too. */
rf_status rf_fit_open(const rf_config *config, const int32_t *keep, int levels, int length, int threads, rf_fit *fit);
void rf_fit_free(rf_fit *fit);

/* For each sample in turn. Between samples, every rank has the same sums. The last is collective. */
void rf_fit_begin_sample(rf_fit *fit, const rf_world *world);
rf_status rf_fit_end_sample(rf_fit *fit, rf_world *world);

/* Takes in a layer's tile scores. */
rf_status rf_fit_layer(rf_fit *fit, const rf_prefill *prefill, int layer);

void rf_fit_finish(rf_fit *fit);

/* One row's thresholds, for ascending levels. It reorders the scores, none of which is NaN. */
void rf_row_thresholds(float *scores, int count, const int32_t *keep, int levels, double *thresholds);

#endif
