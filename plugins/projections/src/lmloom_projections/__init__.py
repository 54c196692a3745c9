"""Projections from logits to probabilities for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "projection", "softmax", "lmloom_projections.softmax:Softmax", "Softmax, with a temperature"
    )
