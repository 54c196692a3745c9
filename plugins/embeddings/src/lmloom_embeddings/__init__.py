"""Embeddings for lmloom."""

import lmloom

_PARTS = [
    ("embedding", "learned", "tables:Learned", "A table of vectors"),
    ("embedding", "one-hot", "tables:OneHot", "Basis vectors"),
    (
        "embedding",
        "n-gram",
        "ngrams:NGram",
        "Adds hashed vectors for the n-grams that end at each token",
    ),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_embeddings.{place}", summary, default=name == "learned")
