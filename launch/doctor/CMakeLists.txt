add_library(rf_doctor STATIC doctor.c findings.c)
target_link_libraries(rf_doctor PUBLIC rf_runtime PRIVATE found::dnnl)
