add_library(rf_check STATIC check.c check_attention.c check_operations.c mirror.c)
target_link_libraries(rf_check PUBLIC rf_dist PRIVATE rf_reference)
