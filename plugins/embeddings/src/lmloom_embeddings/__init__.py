"""Embeddings for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "embedding",
        "n-gram",
        "lmloom_embeddings.ngrams:NGram",
        "Adds hashed vectors for the n-grams that end at each token",
    )
