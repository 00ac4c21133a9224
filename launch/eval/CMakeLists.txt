add_library(rf_eval STATIC contest.c map.c needle.c perplexity.c predictions.c quiz.c resume.c rows.c
                           table.c table_print.c task_file.c task_name.c task_prompt.c tasks.c)
target_link_libraries(rf_eval PUBLIC rf_study rf_judge PRIVATE PkgConfig::utf8proc PkgConfig::xxhash)

target_sources(rf_cli PRIVATE ../cli/eval.c)
target_link_libraries(rf_cli PUBLIC rf_eval)
