add_library(rf_plan STATIC cluster.c plan.c)
target_link_libraries(rf_plan PUBLIC rf_runtime)
