"""A new plugin, ready to install."""
