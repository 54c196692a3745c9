"""Tuned starting points for lmloom specs."""

import lmloom

_PARTS = [
    ("preset", "default", "presets:Default", "A good model in about a minute on two cores"),
    ("preset", "transformer", "presets:Transformer", "A larger transformer, in a few minutes"),
    ("preset", "lstm", "presets:LSTM", "An LSTM in about a minute"),
    ("preset", "masked", "presets:Masked", "A masked model, in a few minutes"),
    ("preset", "sparse", "presets:Sparse", "The default, with 1.5-entmax"),
    ("preset", "llama", "presets:Llama", "The default's size, ready to export"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_presets.{place}", summary)
