add_library(rf_calib STATIC blasst_fit.c calibration.c candidates.c cut_fit.c fit.c fitters.c flux_fit.c ladder.c loss.c
                            probe.c resolve.c store.c texts.c)
target_link_libraries(rf_calib PUBLIC rf_model PRIVATE OpenMP::OpenMP_C PkgConfig::xxhash)
add_subdirectory(judge)
