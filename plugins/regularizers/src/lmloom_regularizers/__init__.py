"""Regularizers for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "regularizer",
        "dropout",
        "lmloom_regularizers.dropout:Dropout",
        "Zeroes activations at random in training",
    )
