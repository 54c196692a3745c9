"""The `lmloom` command: thin shells round the public functions. Torch waits until one runs."""
