target_sources(rf_runtime PRIVATE answers.c caches.c journal.c logits.c plan.c run.c tasks.c)
