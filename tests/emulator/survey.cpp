/* Where the emulated GPUs sit: on a bus that no real host has, and linked in pairs as A6000s are. */
#include <cublas_v2.h>

#include <cstdio>

#include "tests/emulator/settings.h"

static bool exists(int device) { return device >= 0 && device < emulator::settings().gpus; }

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    snprintf(text, length, "EEEE:%02X:00.0",
             (emulator::settings().first_gpu + device) / emulator::settings().slices + 1);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetP2PAttribute(int *value, cudaDeviceP2PAttr attribute, int from, int to) {
    if (!exists(from) || !exists(to) || from == to) return cudaErrorInvalidDevice;
    if (attribute != cudaDevP2PAttrNativeAtomicSupported) emulator::fault("that peer attribute is not emulated");
    *value = from / 2 == to / 2;
    return cudaSuccess;
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : type == MINOR_VERSION ? CUBLAS_VER_MINOR : CUBLAS_VER_PATCH;
    return CUBLAS_STATUS_SUCCESS;
}
