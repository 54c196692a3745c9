"""Commands that put lmloom models to work on text: fill, rescore and minimal pairs."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"filling": ["fill"], "rescoring": ["rescore"]}
)

_PARTS = [
    ("command", "fill", "commands:Fill", "Fill the [MASK] in a text"),
    ("command", "rescore", "commands:Rescore", "Pick from a speech recogniser's n-best lists"),
    (
        "evaluator",
        "minimal-pairs",
        "pairs:MinimalPairs",
        "Accuracy on pairs of a good and a bad sentence",
    ),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_scoring.{place}", summary)
