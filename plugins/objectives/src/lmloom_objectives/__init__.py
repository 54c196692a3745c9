"""Training objectives for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "objective", "mle", "lmloom_objectives.mle:MLE", "Maximum likelihood of the next token"
    )
