target_sources(rf_engine PRIVATE answers.c caches.c journal.c logits.c plan.c run.c tasks.c)
