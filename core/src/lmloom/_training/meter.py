"""The figures that training logs."""

from torch import Tensor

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
