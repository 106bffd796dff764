"""Store new jobs and batches."""
