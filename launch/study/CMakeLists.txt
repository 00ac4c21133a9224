set(commit_header ${CMAKE_CURRENT_BINARY_DIR}/commit.h)
set(write_commit ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DHEADER=${commit_header} -P
                 ${CMAKE_CURRENT_SOURCE_DIR}/commit.cmake)
execute_process(COMMAND ${write_commit}) # for linters, which configure but do not build
add_custom_target(rf_commit COMMAND ${write_commit} BYPRODUCTS ${commit_header} COMMENT "Reading the commit" VERBATIM)

add_library(rf_study STATIC measure.c operations.c origin.c row.c study.c subset.c table.c traffic.c)
target_link_libraries(rf_study PUBLIC rf_engine)
target_include_directories(rf_study PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(rf_study rf_commit)

target_sources(rf_cli PRIVATE ../cli/bench_flags.c ../cli/bench_prefill.c ../cli/bench_ring.c)
target_link_libraries(rf_cli PUBLIC rf_study)
