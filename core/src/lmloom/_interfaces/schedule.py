"""The learning rate over time."""

import abc
from collections.abc import Sequence

from lmloom._interfaces.part import Part


class Schedule(Part):
    """Scales every learning rate. Implement `factor`."""

    kind = "schedule"

    @abc.abstractmethod
    def factor(self, step: int, steps: int, losses: Sequence[float]) -> float:
        """The scale at `step`, from 0 to `steps` - 1, given the validation losses so far."""
