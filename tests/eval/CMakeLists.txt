rf_unit_test(test_intervals SOURCES test_intervals.c LIBRARIES rf_eval)

add_executable(score_answers score_answers.c)
target_link_libraries(score_answers PRIVATE rf_eval)
set_target_properties(score_answers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
