add_subdirectory(tokenizer)

add_library(rf_checkpoint STATIC checkpoint.c config.c generation.c hub.c parts.c random_model.c rope.c settings.c
                                 shards.c weights.c)
target_link_libraries(rf_checkpoint PUBLIC rf_device PRIVATE PkgConfig::xxhash OpenMP::OpenMP_C)

file(GLOB methods CONFIGURE_DEPENDS attention/*.c)
add_library(rf_model STATIC agenda.c decode.c forward.c kv_read.c kv_write.c layer.c prefill.c prune.c rates.c
                            schedule.c workspace.c ${methods})
target_link_libraries(rf_model PUBLIC rf_checkpoint rf_dist PRIVATE PkgConfig::xxhash OpenMP::OpenMP_C)
