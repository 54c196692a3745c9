"""The run folder: all that a model needs, with no pickle and no code in it."""
