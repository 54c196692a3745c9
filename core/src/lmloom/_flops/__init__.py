"""Counts the arithmetic of whatever runs, however it is spelled and whichever kernel does it."""
