"""Regularizers for lmloom."""

import lmloom

_PARTS = [
    ("dropout", "dropout:Dropout", "Zeroes activations at random in training"),
    ("weight-drop", "dropout:WeightDrop", "Zeroes weights at random in training"),
    ("weight-decay", "penalties:WeightDecay", "Penalises large weights"),
    ("label-smoothing", "penalties:LabelSmoothing", "Softens the targets"),
    ("entropy", "penalties:Entropy", "Penalises peaked predictions"),
    ("layer-norm", "norms:LayerNorm", "Normalises each position's features"),
    ("batch-norm", "norms:BatchNorm", "Normalises each feature over the batch, causally"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for name, place, summary in _PARTS:
        registry.add("regularizer", name, f"lmloom_regularizers.{place}", summary)
