# What pip builds: the attention library alone, from compilers and OpenMP, with CUDA where nvcc is found.
cmake_minimum_required(VERSION 3.22)
project(ringfill_attention LANGUAGES C)

get_filename_component(root ../.. ABSOLUTE)
include(${root}/cmake/flags.cmake)
include_directories(${root} ${root}/include)

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)

if(NOT "$ENV{RINGFILL_CUDA}" STREQUAL OFF)
    find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
endif()
if(CMAKE_CUDA_COMPILER)
    set(RINGFILL_HAS_CUDA ON)
    include(${root}/cmake/enable_cuda.cmake)
endif()

# kernels/ is built as it is for the runtime, less the parts that need Jansson and oneDNN.
set(base quota.c dtype.c file.c status.c text.c)
list(TRANSFORM base PREPEND ${root}/base/)
add_library(rf_base STATIC ${base})
target_link_libraries(rf_base PUBLIC m)
add_library(found::dnnl INTERFACE IMPORTED)
add_subdirectory(${root}/kernels kernels EXCLUDE_FROM_ALL)
set_source_files_properties(${root}/kernels/cpu/linear.c TARGET_DIRECTORY rf_cpu PROPERTIES HEADER_FILE_ONLY ON)

install(TARGETS ringfill_attention LIBRARY DESTINATION ringfill)
install(FILES ${root}/include/ringfill/attention.h ${root}/include/ringfill/status.h DESTINATION ringfill/include/ringfill)
