#include "runtime/check/mirror.h"

#include <math.h>
#include <stdio.h>

#include "base/random.h"
#include "base/sizes.h"

rf_status rf_mirror_open(rf_device *device, size_t bytes, rf_mirror *mirror) {
    *mirror = (rf_mirror){.device = device};
    RF_TRY(rf_device_alloc(device, RF_DEVICE_MEMORY, bytes, &mirror->buffer));
    return RF_NEW(mirror->host, mirror->buffer.bytes);
}

void rf_mirror_close(rf_mirror *mirror) {
    rf_device_free(mirror->device, &mirror->buffer);
    free(mirror->host);
}

rf_status rf_mirror_upload(const rf_mirror *mirror) {
    return mirror->device->ops->upload(mirror->device, mirror->buffer.data, mirror->host, mirror->buffer.bytes);
}

rf_status rf_mirror_download(const rf_mirror *mirror) {
    return mirror->device->ops->download(mirror->device, mirror->host, mirror->buffer.data, mirror->buffer.bytes);
}

static void *address_of(rf_tensor tensor, int64_t row, int64_t col) {
    return rf_cols(rf_rows(tensor, row, 1), col, 1).data;
}

double rf_element(rf_tensor tensor, int64_t row, int64_t col) {
    float value = 0;
    rf_convert(&value, RF_F32, address_of(tensor, row, col), tensor.dtype, 1);
    return value;
}

void rf_draw(rf_tensor tensor, uint64_t seed, float deviation) {
    for (int64_t row = 0; row < tensor.rows; row++) {
        for (int64_t col = 0; col < tensor.cols; col++) {
            const float value = deviation * rf_random_normal(seed, (uint64_t)(row * tensor.cols + col));
            rf_convert(address_of(tensor, row, col), tensor.dtype, &value, RF_F32, 1);
        }
    }
}

rf_kernel_result *rf_add_result(rf_kernel_results *results, const char *name) {
    rf_kernel_result *result = &results->at[results->count++];
    *result = (rf_kernel_result){0};
    snprintf(result->name, sizeof result->name, "%s", name);
    return result;
}

void rf_compare(rf_kernel_result *result, double value, double expected) {
    result->error = fmax(result->error, isnan(value) ? INFINITY : fabs(value - expected));
}
