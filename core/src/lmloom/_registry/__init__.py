"""Finds plugins, and knows each part by its kind and name. It imports no torch."""
