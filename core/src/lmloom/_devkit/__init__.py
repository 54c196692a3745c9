"""For plugin authors: the laws that parts must keep, and the scaffold of a new plugin."""
