/* What CUDA's and cuBLAS's errors mean to the user. */
#ifndef RF_KERNELS_CUDA_ERRORS_H
#define RF_KERNELS_CUDA_ERRORS_H

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <cstring>

#include "base/status.h"

namespace rf {

inline const char *cure_for(cudaError_t error) {
    switch (error) {
    case cudaErrorUnsupportedPtxVersion: /* a driver runs a later toolkit's machine code, but not its PTX */
    case cudaErrorJitCompilerNotFound:
    case cudaErrorNoKernelImageForDevice:
        return " This build has no machine code for the GPU, and the driver can make none. Add the GPU's architecture "
               "to CMAKE_CUDA_ARCHITECTURES, or update the driver.";
    case cudaErrorDevicesUnavailable:
        return " Another process may have the GPU to itself. Start one rank for each GPU, and see nvidia-smi.";
    case cudaErrorLaunchFailure:
    case cudaErrorIllegalInstruction:
        return " The hopper kernel ends so when it has waited seconds at a barrier. Try --kernel mma, or for the "
               "drop-in "
               "RINGFILL_KERNEL=mma.";
    case cudaErrorLaunchTimeout: return " A display's watchdog ended a kernel. Use a GPU that drives no display.";
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable: return " The hardware is at fault. See nvidia-smi -q, and use another GPU.";
    default: return "";
    }
}

/* A kernel's fault comes back from whatever is called next, and from every call after that. */
inline rf_status cuda_failure(const char *deed, cudaError_t error) {
    const char *cause = cudaGetErrorString(error);
    return rf_fail("%s: %s%s%s", deed, cause, cause[strlen(cause) - 1] == '.' ? "" : ".", cure_for(error));
}

} // namespace rf

#define RF_CUDA_TRY(call)                                                  \
    do {                                                                   \
        const cudaError_t error_ = (call);                                 \
        if (error_ != cudaSuccess) return rf::cuda_failure(#call, error_); \
    } while (0)

#define RF_CUBLAS_TRY(call)                                                                                  \
    do {                                                                                                     \
        const cublasStatus_t error_ = (call);                                                                \
        if (error_ != CUBLAS_STATUS_SUCCESS) return rf_fail("%s: %s", #call, cublasGetStatusString(error_)); \
    } while (0)

#endif
