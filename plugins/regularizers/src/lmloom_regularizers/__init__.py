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
    registry.add(
        "regularizer",
        "weight-drop",
        "lmloom_regularizers.dropout:WeightDrop",
        "Zeroes weights at random in training",
    )
    registry.add(
        "regularizer",
        "weight-decay",
        "lmloom_regularizers.penalties:WeightDecay",
        "Penalises large weights",
    )
    registry.add(
        "regularizer",
        "label-smoothing",
        "lmloom_regularizers.penalties:LabelSmoothing",
        "Softens the targets",
    )
    registry.add(
        "regularizer",
        "entropy",
        "lmloom_regularizers.penalties:Entropy",
        "Penalises peaked predictions",
    )
    registry.add(
        "regularizer",
        "layer-norm",
        "lmloom_regularizers.norms:LayerNorm",
        "Normalises each position's features",
    )
    registry.add(
        "regularizer",
        "batch-norm",
        "lmloom_regularizers.norms:BatchNorm",
        "Normalises each feature over the batch, causally",
    )
