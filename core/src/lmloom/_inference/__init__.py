"""Putting a model to use: held-out figures, the scores of texts, and new text."""
