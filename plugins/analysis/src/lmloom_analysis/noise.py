"""What a few seeds can tell. Their results are taken to be normal, and independent."""

import math
import statistics
from collections.abc import Mapping, Sequence

import attrs
from scipy import stats

CONFIDENCE = 0.95


@attrs.frozen
class Estimate:
    """The mean of `values`, and Student's interval for it. One value gives no interval."""

    mean: float
    low: float | None
    high: float | None
    values: tuple[float, ...]


def estimate(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    mean = statistics.fmean(values)
    if len(values) < 2 or not math.isfinite(mean):
        return Estimate(mean, None, None, tuple(values))
    half = float(stats.t.ppf((1 + confidence) / 2, len(values) - 1)) * _variance(values) ** 0.5
    return Estimate(mean, mean - half, mean + half, tuple(values))


def paired(one: Mapping[int, float], other: Mapping[int, float], arms: int) -> Estimate | None:
    """One minus the other, seed by seed. The intervals of all pairs of `arms` hold together."""
    differences = [one[seed] - other[seed] for seed in one if seed in other]
    if len(differences) < 2 or not all(map(math.isfinite, differences)):
        return None
    return estimate(differences, 1 - (1 - CONFIDENCE) / math.comb(arms, 2))


def p_value(one: Estimate, other: Estimate, arms: int) -> float | None:
    """The chance of so wide a gap between any two of so many equal `arms` (Games and Howell).

    It allows for unequal variances, and for having picked the best after looking. With two arms it
    is Welch's t-test.
    """
    if one.low is None or other.low is None:
        return None
    gap, samples = abs(one.mean - other.mean), (one.values, other.values)
    if not (variance := sum(map(_variance, samples))):
        return float(not gap)
    freedom = variance**2 / sum(_variance(sample) ** 2 / (len(sample) - 1) for sample in samples)
    return float(stats.studentized_range.sf(gap / math.sqrt(variance / 2), arms, freedom))


def _variance(values: Sequence[float]) -> float:
    """The variance of the mean of some values."""
    return statistics.variance(values) / len(values)
