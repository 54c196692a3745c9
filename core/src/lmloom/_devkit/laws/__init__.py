"""The executable contract: what `plugin check` and `lmloom.testing` hold each part to."""
