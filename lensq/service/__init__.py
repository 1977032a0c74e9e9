"""Jobs, batches and files: their records in the store, and the tasks that move them on."""
