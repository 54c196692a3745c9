"""Plain answers to a newcomer's questions about one run. It imports no torch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

METHODS = {
    "uniform": "a blind guess",
    "unigram": "counting bytes",
    "kneser-ney": "counting 6-grams of bytes",
    "xz": "a file compressor",
    "model": "this model",
}

_RISE, _GAP = 1.01, 1.1  # The validation loss, over its lowest and over that of training.


def standing(model: float, counting: float) -> str:
    """Say how a model's bits per byte stand against those of the 6-grams. Within 1% is a tie."""
    if not math.isfinite(model):
        return "The model rules out some of the text, so it does worse than counting 6-grams."
    if abs(model - counting) <= counting / 100:
        return "The model predicts the text about as well as counting 6-grams does."
    verdict, amount = ("better", "fewer") if model < counting else ("worse", "more")
    return (
        f"The model predicts the text {verdict} than counting 6-grams does: it needs "
        f"{abs(model / counting - 1):,.0%} {amount} bits."
    )


def overfitting(history: Sequence[Mapping[str, Any]], *, comparable: bool) -> str:
    """Say whether a run overfitted. If `comparable`, training has the loss of validation."""
    measured = [row for row in history if "loss" in (row.get("validation") or {})]
    losses = [math.inf if (loss := row["validation"]["loss"]) is None else loss for row in measured]
    if len(measured) < 2 or not math.isfinite(min(losses)):
        return "That cannot be told, as the run has fewer than two finite validation losses."
    lowest, last = measured[losses.index(min(losses))], measured[-1]
    if losses[-1] > _RISE * min(losses):
        return (
            f"Yes. Its validation loss was lowest at step {lowest['step']:,}, at "
            f"{min(losses):.3f}, and had risen to {losses[-1]:.3f} by step {last['step']:,}. The "
            "run keeps its best checkpoint. More data, fewer steps or more dropout would help."
        )
    trend = "was still falling at the end" if lowest is last else "had levelled off by the end"
    training = [row["loss"] for row in history if row.get("loss") is not None]
    if comparable and training and losses[-1] > _GAP * training[-1]:
        return (
            f"Somewhat. Its loss is {training[-1]:.3f} on the data that it learned from, and "
            f"{losses[-1]:.3f} on the validation data. But the second {trend}, so the gap did no "
            "harm. More data would help more than more steps."
        )
    return f"No. Its validation loss {trend}, at {losses[-1]:.3f}."
