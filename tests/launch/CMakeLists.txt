rf_unit_test(test_api SOURCES test_api.c
             LIBRARIES rf_calib rf_runtime rf_dist rf_cuda $<$<BOOL:${RINGFILL_HAS_CUDA}>:found::nccl>)

# Runs the jobs of test_failed_writes.py.
add_executable(fail_write fail_write.c)
target_link_libraries(fail_write PRIVATE Threads::Threads)
set_target_properties(fail_write PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
