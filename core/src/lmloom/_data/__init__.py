"""The way to the plugins that read data and make batches of it."""
