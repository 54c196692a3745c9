"""Projections from logits to probabilities for lmloom."""

import lmloom

_PARTS = [
    ("projection", "softmax", "softmax:Softmax", "Softmax, with a temperature"),
    ("projection", "sparsemax", "entmax:Sparsemax", "The nearest point of the simplex"),
    ("projection", "entmax", "entmax:Entmax", "From softmax to sparsemax"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_projections.{place}", summary)
