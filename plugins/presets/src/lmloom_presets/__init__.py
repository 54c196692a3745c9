"""Tuned starting points for lmloom specs."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "preset",
        "default",
        "lmloom_presets.presets:Default",
        "A good model in about a minute on two cores",
    )
    registry.add(
        "preset",
        "transformer",
        "lmloom_presets.presets:Transformer",
        "A larger transformer, in a few minutes",
    )
    registry.add("preset", "lstm", "lmloom_presets.presets:LSTM", "An LSTM in about a minute")
    registry.add(
        "preset", "masked", "lmloom_presets.presets:Masked", "A masked model, in a few minutes"
    )
    registry.add(
        "preset", "sparse", "lmloom_presets.presets:Sparse", "The default, with 1.5-entmax"
    )
    registry.add(
        "preset", "llama", "lmloom_presets.presets:Llama", "The default's size, ready to export"
    )
