#include "calib/fitters.h"

#include "base/sizes.h"

extern const rf_fitter rf_blasst_fitter;
extern const rf_fitter rf_flux_fitter;
extern const rf_fitter rf_cut_fitter;

static const rf_fitter *const all[RF_MOST_FITTERS] = {
    &rf_blasst_fitter,
    &rf_flux_fitter,
    &rf_cut_fitter,
    NULL,
};

rf_status rf_fitters_open(const rf_config *config, int samples, rf_fitters *fitters) {
    *fitters = (rf_fitters){0};
    for (int i = 0; all[i]; i++) {
        char *state = NULL;
        fitters->bytes[i] = all[i]->state_bytes(config, samples);
        RF_TRY(RF_NEW(state, fitters->bytes[i]));
        fitters->states[fitters->count++] = state;
        if (all[i]->open) RF_TRY(all[i]->open(state, config, samples));
    }
    return RF_OK;
}

rf_status rf_fitters_observe(const rf_fitters *fitters, int sample, rf_probe *probe) {
    for (int i = 0; all[i]; i++) RF_TRY(all[i]->observe(fitters->states[i], sample, probe));
    return RF_OK;
}

rf_status rf_fitters_finish(const rf_fitters *fitters, rf_tables *tables) {
    for (int i = 0; all[i]; i++) RF_TRY(all[i]->finish(fitters->states[i], tables));
    return RF_OK;
}

void rf_fitters_close(rf_fitters *fitters) {
    for (int i = 0; all[i] && i < fitters->count; i++) {
        if (all[i]->close) all[i]->close(fitters->states[i]);
        free(fitters->states[i]);
    }
    *fitters = (rf_fitters){0};
}
