"""Commands that put lmloom models to work on text: fill, rescore and minimal pairs."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"filling": ["fill"], "rescoring": ["rescore"]}
)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("command", "fill", "lmloom_scoring.commands:Fill", "Fill the [MASK] in a text")
    registry.add(
        "command",
        "rescore",
        "lmloom_scoring.commands:Rescore",
        "Pick from a speech recogniser's n-best lists",
    )
    registry.add(
        "evaluator",
        "minimal-pairs",
        "lmloom_scoring.pairs:MinimalPairs",
        "Accuracy on pairs of a good and a bad sentence",
    )
