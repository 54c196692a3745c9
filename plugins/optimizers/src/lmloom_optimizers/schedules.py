"""Learning-rate schedules."""

import math
from collections.abc import Iterable, Sequence

import attrs

import lmloom


@attrs.frozen
class Constant(lmloom.Schedule):
    """The optimizer's own rate, after a warm-up if there is one."""

    warmup: float = lmloom.option(0.0, "Below 1 a share of the run, or else steps.", at_least=0)

    def factor(self, step: int, steps: int, losses: Sequence[float]) -> float:
        warmup = self.warmup if self.warmup >= 1 else self.warmup * steps
        return min((step + 1) / max(warmup, 1), self.ceiling(step, steps, losses))

    def ceiling(self, step: int, steps: int, losses: Sequence[float]) -> float:
        """The factor but for the warm-up."""
        return 1.0


@attrs.frozen
class Linear(Constant):
    """Rises to the full rate, holds it, and falls in a straight line over the end of the run."""

    warmup: float = lmloom.option(0.02, "Below 1 a share of the run, or else steps.", at_least=0)
    decay: float = lmloom.option(
        0.6, "The last share of the run, in which the rate falls.", at_least=0, at_most=1
    )
    floor: float = lmloom.option(0.0, "The share of the rate that is left.", at_least=0, at_most=1)

    def ceiling(self, step: int, steps: int, losses: Sequence[float]) -> float:
        left = min((steps - step) / max(self.decay * steps, 1), 1)
        return self.floor + (1 - self.floor) * self.curve(left)

    def curve(self, left: float) -> float:
        return left


@attrs.frozen
class Cosine(Linear):
    """Rises to the full rate, and falls along half a cosine."""

    decay: float = lmloom.option(
        1.0, "The last share of the run, in which the rate falls.", at_least=0, at_most=1
    )

    def curve(self, left: float) -> float:
        return (1 - math.cos(math.pi * left)) / 2


@attrs.frozen
class OnPlateau(Constant):
    """Cuts the rate whenever validation has gone so long without a new best."""

    cut: float = lmloom.option(0.25, "What each cut multiplies the rate by.", above=0, below=1)
    patience: int = lmloom.option(1, "Validations without a gain before a cut.", at_least=1)

    def ceiling(self, step: int, steps: int, losses: Sequence[float]) -> float:
        best, stalled, cuts = math.inf, 0, 0
        for loss in losses:
            best, stalled = min(best, loss), 0 if loss < best else stalled + 1
            if stalled == self.patience:
                stalled, cuts = 0, cuts + 1
        return self.cut**cuts

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.data and not spec.data.validation:
            yield "it follows the validation loss, and data.validation is 0"
