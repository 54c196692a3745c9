"""Regularizers for lmloom."""

import lmloom

_PARTS = [
    ("regularizer", "dropout", "dropout:Dropout", "Zeroes activations at random in training"),
    ("regularizer", "weight-drop", "dropout:WeightDrop", "Zeroes weights at random in training"),
    ("regularizer", "weight-decay", "penalties:WeightDecay", "Penalises large weights"),
    ("regularizer", "label-smoothing", "penalties:LabelSmoothing", "Softens the targets"),
    ("regularizer", "entropy", "penalties:Entropy", "Penalises peaked predictions"),
    ("regularizer", "layer-norm", "norms:LayerNorm", "Normalises each position's features"),
    (
        "regularizer",
        "batch-norm",
        "norms:BatchNorm",
        "Normalises each feature over the batch, causally",
    ),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_regularizers.{place}", summary)
