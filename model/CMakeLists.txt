add_subdirectory(tokenizer)
add_subdirectory(checkpoint)
add_subdirectory(sparse)

add_library(rf_model STATIC batch_plan.c attend.c decode.c forward.c kv_file.c layer.c prefill.c prune.c rates.c
                            schedule.c workspace.c)
target_link_libraries(rf_model PUBLIC rf_sparse PRIVATE rf_problem PkgConfig::xxhash OpenMP::OpenMP_C)
