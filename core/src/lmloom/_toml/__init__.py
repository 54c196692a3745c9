"""Reads TOML tables into attrs classes, strictly, and finds every problem in one pass."""
