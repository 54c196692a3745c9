"""Records in files, and the way to the plugins that make batches of them."""
