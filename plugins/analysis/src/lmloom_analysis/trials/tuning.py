"""Finds the best value of a setting. It sees numbers alone, so it can be tried in simulation.

A loss is anything of which less is better. That of a run which diverged is infinite.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

RATE = "optimizer.lr"

Values = Mapping[str, float]
Losses = Callable[[Sequence[Values]], Sequence[float]]
"""The loss of one run with each of some settings."""

_WIDE, _NARROW, _FINEST = 2, 1, 0.25  # steps, in octaves
_FURTHEST = 6  # steps from the start
_RISE, _CLIFF = 0.01, 0.1  # shares of the best loss
_RETREATS = 4


@attrs.frozen
class Search:
    """`tried` has the loss at each value. The `best` need not be one of those."""

    best: float
    bracketed: bool
    tried: Mapping[float, float]


def tune(
    losses: Losses, start: Values, known: Collection[str], shares: Collection[str] = ()
) -> dict[str, Search]:
    """Tune each setting in turn, and the rate last. The `known` ones start near their best.

    `shares` lie between 0 and 1, as a momentum does.
    """
    values, found = dict(start), dict[str, Search]()
    others, rate = [key for key in start if key != RATE], [RATE] if RATE in start else []
    for key in [*(rate if others and RATE not in known else ()), *others, *rate]:
        found[key] = search(
            lambda tries, key=key: losses([values | {key: tried} for tried in tries]),  # type: ignore[misc]
            values[key],
            wide=key not in known and key not in found,
            share=key in shares,
        )
        values[key] = found[key].best
    return found


def search(
    losses: Callable[[Sequence[float]], Sequence[float]],
    start: float,
    *,
    wide: bool,
    share: bool = False,
) -> Search:
    """Bracket the best on a logarithmic grid, and take the vertex of a parabola through three."""

    def value(octaves: float) -> float:
        if share:  # It is the odds that double.
            return round(1 / (1 + (1 / start - 1) / 2**octaves), 6)
        return float(f"{start * 2**octaves:.3g}")

    step, tried = _WIDE if wide else _NARROW, dict[float, float]()
    wanted: list[float] = [-step, 0, step]
    while wanted:
        tried |= zip(wanted, losses([value(octaves) for octaves in wanted]), strict=True)
        grid = sorted(tried)
        best = min(grid, key=tried.__getitem__)
        # On a plateau, noise alone would make a bracket. So a wide search looks for real slopes.
        enough = tried[best] + _RISE * abs(tried[best]) if wide else tried[best]
        open_ends = [end for end in (grid[0], grid[-1]) if tried[end] <= enough]
        if math.isinf(tried[best]):
            open_ends = grid[:1]
        beyond = (end + math.copysign(step, end) for end in open_ends)
        wanted = [octaves for octaves in beyond if abs(octaves) <= _FURTHEST * step]
        if not open_ends:
            wanted = _between(tried, _neighbours(grid, best), best)
    if not open_ends:
        below, above = _neighbours(grid, best)
        if math.isinf(tried[above]) and below > grid[0]:  # The parabola keeps off a cliff.
            three = [(x, tried[x]) for x in (_neighbours(grid, below)[0], below, best)]
            best = min(max(_vertex(three, best), below), best)
        else:
            best = _vertex([(x, tried[x]) for x in (below, best, above)], best)
    return Search(value(best), not open_ends, {value(octaves): tried[octaves] for octaves in grid})


def _neighbours(grid: Sequence[float], best: float) -> tuple[float, float]:
    return grid[grid.index(best) - 1], grid[grid.index(best) + 1]


def _between(tried: Mapping[float, float], neighbours: Sequence[float], best: float) -> list[float]:
    """A parabola fits only near the bottom, and not at all across a cliff."""

    def too_far(other: float) -> bool:
        cliff = tried[other] - tried[best] > _CLIFF * abs(tried[best])
        return abs(other - best) > (_FINEST if cliff else _NARROW)

    return [(best + other) / 2 for other in neighbours if too_far(other)]


def _vertex(points: Sequence[tuple[float, float]], otherwise: float) -> float:
    (x0, y0), (x1, y1), (x2, y2) = points
    before, after = (y1 - y0) / (x1 - x0), (y2 - y1) / (x2 - x1)
    if not 0 < after - before < math.inf:
        return otherwise
    return (x0 + x1) / 2 - before * (x2 - x0) / (2 * (after - before))


def settle(losses: Callable[[Values], Sequence[float]], values: Values) -> Values:
    """Lower the rate while any seed diverges. `losses` gives a loss for each seed."""
    for _ in range(_RETREATS if RATE in values else 0):
        if all(map(math.isfinite, losses(values))):
            break
        values = {**values, RATE: float(f"{values[RATE] / math.sqrt(2):.3g}")}
    return values
