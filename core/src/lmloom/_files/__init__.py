"""Finding and reading the files that users bring."""
