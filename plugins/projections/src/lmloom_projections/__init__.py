"""Projections from logits to probabilities for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "projection", "softmax", "lmloom_projections.softmax:Softmax", "Softmax, with a temperature"
    )
    registry.add(
        "projection",
        "sparsemax",
        "lmloom_projections.entmax:Sparsemax",
        "The nearest point of the simplex",
    )
    registry.add(
        "projection", "entmax", "lmloom_projections.entmax:Entmax", "From softmax to sparsemax"
    )
