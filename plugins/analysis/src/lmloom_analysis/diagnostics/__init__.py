"""Questions about one model. Each module has a function that returns data, and its `plot`."""
