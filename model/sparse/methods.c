#include <string.h>

#include "model/sparse/method.h"

extern const rf_method rf_window_method;
extern const rf_method rf_xattn_method;
extern const rf_method rf_fft_method;

extern const rf_method rf_bsfa_method;
extern const rf_method rf_blasst_method;

extern const rf_method rf_flux_method;
extern const rf_method rf_cut_method;

static const rf_method dense = {.name = "dense", .kind = RF_KINDS};

const rf_method *const rf_methods[] = {
    &dense,

    /* selectors */
    &rf_window_method,
    &rf_xattn_method,
    &rf_fft_method,

    /* gates */
    &rf_bsfa_method,
    &rf_blasst_method,

    /* routers and pruners */
    &rf_flux_method,
    &rf_cut_method,
    NULL,
};

int rf_method_number(const char *name) {
    for (int i = 0; rf_methods[i]; i++)
        if (strcmp(rf_methods[i]->name, name) == 0) return i;
    return 0;
}

bool rf_same_choice(const rf_choice *a, const rf_choice *b) {
    bool same = a->method == b->method;
    for (int i = 0; i < RF_MOST_KEYS; i++) same = same && a->keys[i] == b->keys[i];
    return same;
}

bool rf_always(const rf_choice *choice) {
    (void)choice;
    return true;
}

bool rf_any_whole(rf_method_set methods) {
    for (int i = 0; rf_methods[i]; i++)
        if (methods >> i & 1 && rf_methods[i]->whole) return true;
    return false;
}
