"""Records in files, and examples and texts as batches."""
