cmake_minimum_required(VERSION 3.22)
project(ringfill VERSION 0.1.0 DESCRIPTION "Prefill of very long prompts on a ring of MPI ranks" LANGUAGES C)

option(RINGFILL_CUDA "Build the CUDA path where nvcc is found" ON)
option(RINGFILL_TESTS "Build the tests" ON)
option(RINGFILL_WERROR "Treat warnings as errors" OFF)
option(RINGFILL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(cmake/flags.cmake)
include(cmake/dependencies.cmake)

# From the bottom up: a folder includes headers only from those before it.
add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(scheduler)
add_subdirectory(dist)
add_subdirectory(model)
add_subdirectory(runtime)
add_subdirectory(calib)
add_subdirectory(launch)
add_subdirectory(launch/library)
add_subdirectory(launch/manual)
add_subdirectory(examples)

include(cmake/install.cmake)
include(cmake/packages.cmake)

if(RINGFILL_HAS_CUDA)
    add_subdirectory(tests/emulator)
endif()
if(RINGFILL_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
