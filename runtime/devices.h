/* Reading --device and --dtype on one rank. */
#ifndef RF_RUNTIME_DEVICES_H
#define RF_RUNTIME_DEVICES_H

#include "kernels/device.h"

/* How many GPUs this process is to choose from; 0 for the CPU. Left to itself it takes a GPU where there is one, and
 * fails where one has been allocated but cannot be used. */
rf_status rf_usable_gpus(const char *device_flag, int *gpus);

/* The type in which a GPU computes: by default `stored`, the checkpoint's, with bf16 for fp32. */
rf_status rf_gpu_dtype(const char *dtype_flag, rf_dtype stored, rf_dtype *dtype);

#endif
