"""The text that a diagnostic reads."""

import os
from collections.abc import Iterator, Sequence

import lmloom

MOST_SAMPLES = 100_000

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def refuse_unless_writer(model: lmloom.Model, diagnostic: str) -> None:
    if model.spec.head.outputs != "tokens" or model.spec.objective.masked:
        raise lmloom.LmloomError(f"{diagnostic} is about models that predict the next token")


def refuse_unless_positive(**options: int) -> None:
    for name, number in options.items():
        if number < 1:
            raise lmloom.LmloomError(f"{name} must be at least 1, got {number}")
        if name == "samples" and number > MOST_SAMPLES:
            raise lmloom.LmloomError(f"samples must be at most {MOST_SAMPLES:,}, got {number:,}")


def reach(model: lmloom.Model, tokens: int) -> int:
    """As many of `tokens` as one pass can take."""
    return tokens if model.spec.encoder.recurrent else min(tokens, model.spec.model.context)


def documents(model: lmloom.Model, files: Files) -> Iterator[list[int]]:
    return map(model.tokenizer.encode, model.passages(files))
