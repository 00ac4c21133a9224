file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(rf_sparse STATIC ${sources})
target_link_libraries(rf_sparse PUBLIC rf_checkpoint rf_dist PRIVATE PkgConfig::xxhash OpenMP::OpenMP_C)
