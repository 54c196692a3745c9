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
_FALL, _SEEN = 0.999, 0.05  # It over the one before, and the share of its text that was trained on.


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


def validation_loss(row: Mapping[str, Any]) -> float | None:
    """That of a row of the history, of the kind that the run trains on."""
    figures = row.get("validation") or {}
    loss = figures.get("projection_loss", figures.get("loss", math.nan))
    return math.inf if loss is None else None if math.isnan(loss) else float(loss)


def overfitting(
    history: Sequence[Mapping[str, Any]], *, comparable: bool, trained_on: float = 0.0
) -> str:
    """Say whether a run overfitted. If `comparable`, training has the loss of validation."""
    if trained_on > _SEEN:
        return "That cannot be told, as the model was trained on its validation data."
    by_step = {row["step"]: loss for row in history if (loss := validation_loss(row)) is not None}
    steps, losses = [*by_step], [*by_step.values()]
    if len(losses) < 2 or not math.isfinite(lowest := min(losses)):
        return "That cannot be told, as the run has fewer than two finite validation losses."
    training = {row["step"]: row["loss"] for row in history if row.get("loss") is not None}
    final, turn = [*training.values()][-1:], steps[losses.index(lowest)]
    if losses[-1] > _RISE * lowest:
        rise = (
            f"Its validation loss was lowest at step {turn:,}, at {lowest:.3f}, and had risen to "
            f"{losses[-1]:.3f} by step {steps[-1]:,}."
        )
        if final and final[0] > _RISE * training.get(turn, math.inf):
            return f"No, it got worse on all data. {rise} A lower learning rate may help."
        if losses[-2] <= _RISE * lowest:
            return f"Perhaps. {rise} It rose only once, so that may be noise."
        return f"Yes. {rise} More data, fewer steps or more dropout would help."
    is_falling = losses[-1] < _FALL * min(losses[:-1])
    trend = "was still falling at the end" if is_falling else "had levelled off by the end"
    if comparable and final and losses[-1] > _GAP * final[0]:
        return (
            f"Somewhat. Its loss is {final[0]:.3f} on the data that it learned from, and "
            f"{losses[-1]:.3f} on the validation data. But the second {trend}, so the gap did no "
            "harm. More data would help more than more steps."
        )
    return f"No. Its validation loss {trend}, at {losses[-1]:.3f}."
