"""The figures that training logs."""

import contextlib
import warnings
from collections.abc import Iterator

import attrs
from torch import Tensor

from lmloom._interfaces.reports import listening
from lmloom._team import ALONE, Team


class Meter:
    """Means since they were last taken. The sums stay on their device until then."""

    def __init__(self, team: Team = ALONE) -> None:
        self.team = team
        self.sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, name: str, total: Tensor, terms: int) -> None:
        before, count = self.sums.get(name, (0.0, 0))
        self.sums[name] = before + total.detach().float(), count + terms

    def totals(self) -> dict[str, tuple[float, int]]:
        """Of the whole team."""
        everyone = self.team.gathered({k: (float(total), n) for k, (total, n) in self.sums.items()})
        found = {k: [each[k] for each in everyone if k in each] for own in everyone for k in own}
        return {k: (sum(t for t, _ in each), sum(n for _, n in each)) for k, each in found.items()}

    def take(self) -> dict[str, float]:
        totals, self.sums = self.totals(), {}
        return {name: total / max(terms, 1) for name, (total, terms) in totals.items()}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """For what is reported outside any loss, as by an optimizer or a callback."""
        with listening(None, in_any_mode=True) as reports:
            yield
        for name, value, weight in reports:
            if weight:
                warnings.warn(f'the penalty "{name}" comes too late for the loss', stacklevel=1)
            self.add(name, value, 1)


@attrs.define
class Throughput:
    """What this process has trained on, and the time that those steps alone took."""

    tokens: int = 0
    seconds: float = 0.0
