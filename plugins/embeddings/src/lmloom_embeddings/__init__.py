"""Embeddings for lmloom."""

import lmloom

_PARTS = [
    ("learned", "Learned", "A table of vectors"),
    ("one-hot", "OneHot", "Basis vectors"),
    ("n-gram", "NGram", "Adds hashed vectors for the n-grams that end at each token"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for name, cls, summary in _PARTS:
        target = f"lmloom_embeddings.tables:{cls}"
        registry.add("embedding", name, target, summary, default=name == "learned")
