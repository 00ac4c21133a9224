add_library(rf_engine STATIC batch_file.c calibrate.c devices.c engine.c ids.c method.c pass.c prompt.c reply.c request.c result.c outputs.c speeds.c
                             tokenize.c trace.c tune.c unfinished.c)
target_link_libraries(rf_engine PUBLIC rf_calib rf_tokenizer rf_cpu PkgConfig::xxhash)
target_compile_definitions(rf_engine PRIVATE RINGFILL_VERSION="${PROJECT_VERSION}")

add_library(rf_cli OBJECT cli/bench_attention.c cli/bench_problem.c cli/calibrate.c cli/console.c cli/job_flags.c
                          cli/main.c cli/options.c cli/process.c cli/run.c cli/tokenize.c)
target_link_libraries(rf_cli PUBLIC rf_engine rf_reference OpenMP::OpenMP_C)

add_subdirectory(doctor)
add_subdirectory(plan)
add_subdirectory(run)
add_subdirectory(study)
add_subdirectory(eval)
add_subdirectory(report)

# rf_dist is named so that it comes before the NCCL that it calls.
add_executable(ringfill)
target_link_libraries(ringfill PRIVATE rf_cli rf_engine rf_dist rf_cuda $<$<BOOL:${RINGFILL_HAS_CUDA}>:found::nccl>)

# The same objects, with the emulator in place of the GPU and its libraries. For tests; never installed.
if(RINGFILL_HAS_CUDA)
    add_executable(ringfill-emulated)
    target_link_libraries(ringfill-emulated PRIVATE rf_cli rf_engine rf_dist rf_cuda_emulated rf_nccl_emulated)
endif()
