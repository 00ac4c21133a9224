/* Takes the place of kernels/cpu/linear.c in the attention library, which so does without oneDNN. */
#include "kernels/cpu/cpu.h"

rf_status rf_cpu_linear(rf_device *device, rf_tensor out, rf_tensor x, rf_tensor weight, const float *bias,
                        bool accumulate) {
    (void)device;
    (void)out;
    (void)x;
    (void)weight;
    (void)bias;
    (void)accumulate;
    return rf_fail("the attention library has no projections.");
}
