/* Takes the place of kernels/cuda in a build without the CUDA Toolkit. */
#include "kernels/device.h"
#include "kernels/survey.h"

static const char *const reason = "this ringfill was built without CUDA";

rf_status rf_cuda_count(int *count, const char **why_none) {
    *count = 0;
    *why_none = reason;
    return RF_OK;
}

rf_status rf_cuda_survey(int count, rf_gpu *gpus) {
    (void)gpus;
    return count == 0 ? RF_OK : rf_refuse("%s.", reason);
}

rf_cuda_versions rf_cuda_read_versions(void) { return (rf_cuda_versions){0}; }

rf_status rf_cuda_open(int ordinal, rf_dtype dtype, const char *kernel, rf_device **device) {
    (void)ordinal;
    (void)dtype;
    (void)kernel;
    *device = NULL;
    return rf_refuse("%s. Put nvcc on the PATH and run launch/build.sh again.", reason);
}
