"""Learning-rate schedules."""

from collections.abc import Sequence

import attrs

import lmloom


@attrs.frozen
class Constant(lmloom.Schedule):
    """The optimizer's own rate throughout."""

    def factor(self, step: int, steps: int, losses: Sequence[float]) -> float:
        return 1.0


@attrs.frozen
class Linear(lmloom.Schedule):
    """Rises to the full rate, holds it, and falls in a straight line over the end of the run."""

    warmup: float = lmloom.option(0.02, "A share of the run, or from 1 up, steps.", at_least=0)
    decay: float = lmloom.option(0.6, "The last share of the run.", at_least=0, at_most=1)
    floor: float = lmloom.option(
        0.0, "The share of the rate left at the end.", at_least=0, at_most=1
    )

    def factor(self, step: int, steps: int, losses: Sequence[float]) -> float:
        warmup = self.warmup if self.warmup >= 1 else self.warmup * steps
        rising = (step + 1) / max(warmup, 1)
        falling = self.floor + (1 - self.floor) * (steps - step) / max(self.decay * steps, 1)
        return min(rising, falling, 1.0)
