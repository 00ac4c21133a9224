rf_unit_test(test_checks SOURCES test_checks.c LIBRARIES rf_runtime)
rf_unit_test(test_findings SOURCES test_findings.c
             LIBRARIES rf_doctor rf_runtime rf_dist rf_cuda $<$<BOOL:${RINGFILL_HAS_CUDA}>:found::nccl>)

# Preloaded by tests/launch/test_doctor.py.
add_library(faulty MODULE faulty.c)
target_link_libraries(faulty PRIVATE MPI::MPI_C found::dnnl ${CMAKE_DL_LIBS})
set_target_properties(faulty PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
