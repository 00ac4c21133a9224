add_library(rf_cli OBJECT bench_attention.c bench_prefill.c bench_rates.c bench_ring.c calibrate.c doctor.c eval.c
                          job_flags.c main.c options.c output.c plan.c process.c report.c run.c tokenize.c)
target_link_libraries(rf_cli PUBLIC rf_calib rf_doctor rf_plan rf_report rf_problem OpenMP::OpenMP_C)
