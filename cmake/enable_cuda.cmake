# Machine code from the A100 to the H100, and PTX for later GPUs. A driver older than the toolkit cannot use PTX.
set(CMAKE_CUDA_ARCHITECTURES "80-real;86-real;90a-real;90-virtual" CACHE STRING "CUDA architectures")

# Some releases of CMake, such as 3.24, refuse the "a" of 90a as they try the compiler. All pass it on when they build.
set(rf_architectures ${CMAKE_CUDA_ARCHITECTURES})
string(REGEX REPLACE "([0-9])a" "\\1" CMAKE_CUDA_ARCHITECTURES "${rf_architectures}")
enable_language(CXX CUDA)
set(CMAKE_CUDA_ARCHITECTURES ${rf_architectures})

find_package(CUDAToolkit 12 REQUIRED)
