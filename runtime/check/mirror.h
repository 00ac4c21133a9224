/* What the checks of kernels share: memory that is laid out alike on the host and on the device, and the comparison. */
#ifndef RF_RUNTIME_CHECK_MIRROR_H
#define RF_RUNTIME_CHECK_MIRROR_H

#include "runtime/check/check.h"

typedef struct {
    rf_device *device;
    char *host;
    rf_buffer buffer;
} rf_mirror;

/* The host's side is zeroed. Close the mirror after a failure too. */
rf_status rf_mirror_open(rf_device *device, size_t bytes, rf_mirror *mirror);
void rf_mirror_close(rf_mirror *mirror);
rf_status rf_mirror_upload(const rf_mirror *mirror);
rf_status rf_mirror_download(const rf_mirror *mirror);

/* For tensors on the host. */
double rf_element(rf_tensor tensor, int64_t row, int64_t col);
void rf_draw(rf_tensor tensor, uint64_t seed, float deviation);

rf_kernel_result *rf_add_result(rf_kernel_results *results, const char *name);

/* Raises the result's error to this one's, if that is larger. */
void rf_compare(rf_kernel_result *result, double value, double expected);

#endif
