add_library(rf_study STATIC measure.c row.c study.c subset.c)
target_link_libraries(rf_study PUBLIC rf_runtime PRIVATE rf_doctor)
