target_sources(rf_runtime PRIVATE answers.c caches.c journal.c logits.c run.c tasks.c)
