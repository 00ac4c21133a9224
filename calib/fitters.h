/* What the methods other than BSFA learn from calibration's dense prefills. A method that needs a table has a file
 * here that defines an rf_fitter, and a line in the table of fitters.c. */
#ifndef RF_CALIB_FITTERS_H
#define RF_CALIB_FITTERS_H

#include "calib/probe.h"

typedef struct {
    /* The state is one zeroed block, a whole number of int32_t. Between samples it holds no pointer, so that a job
     * can save it and another go on from it. */
    size_t (*state_bytes)(const rf_config *config, int samples);

    /* Makes it ready for so many samples. Not collective. Either may be NULL. */
    rf_status (*open)(void *state, const rf_config *config, int samples);
    void (*close)(void *state); /* after a failure too */

    /* For each sample and layer in turn, as an observer's `attending`. The probe has taken the layer's queries, and the
     * workspace has room for every method. Every rank must learn the same. */
    rf_status (*observe)(void *state, int sample, rf_probe *probe);

    /* Adds its tables. Not collective. */
    rf_status (*finish)(void *state, rf_tables *tables);
} rf_fitter;

enum { RF_MOST_FITTERS = 8 };

typedef struct {
    int count;
    void *states[RF_MOST_FITTERS];
    size_t bytes[RF_MOST_FITTERS];
} rf_fitters;

/* Each does as its namesake above, for all fitters. Close them after a failure too. */
rf_status rf_fitters_open(const rf_config *config, int samples, rf_fitters *fitters);
rf_status rf_fitters_observe(const rf_fitters *fitters, int sample, rf_probe *probe);
rf_status rf_fitters_finish(const rf_fitters *fitters, rf_tables *tables);
void rf_fitters_close(rf_fitters *fitters);

#endif
