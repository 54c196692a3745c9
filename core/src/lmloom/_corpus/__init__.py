"""From documents to batches, in bounded memory whatever the size of the corpus."""
