"""Records in files, and examples as batches."""
