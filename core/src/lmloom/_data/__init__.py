"""From files to batches, in bounded memory whatever the size of a text corpus."""
