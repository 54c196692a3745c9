"""The pictures of a comparison: the ranking, and how each arm got there."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from matplotlib.figure import Figure

from lmloom_analysis import plots
from lmloom_analysis.arms import Arm
from lmloom_analysis.metrics import grouped, value

MOST_LINES = 16

Row = Mapping[str, Any]


def ranking(groups: Sequence[Sequence[Arm]]) -> Figure:
    return plots.dots(
        *(
            (
                f"validation {_title(group[0])}",
                [(arm.name, attrs.asdict(arm.validation)) for arm in group[: 2 * MOST_LINES]],
            )
            for group in groups
        )
    )


def learning_curves(group: Sequence[Arm]) -> Iterator[tuple[str, Figure]]:
    """Each is the mean over seeds, in a band from the lowest to the highest."""
    metric, shown = group[0].metric, group[:MOST_LINES]

    def held_out(row: Row) -> float | None:
        return value(row["validation"], metric) if row.get("validation") else None

    for caption, y_label, read, clock in (
        ("Validation by step", _title(group[0]), held_out, "step"),
        ("Validation by time", _title(group[0]), held_out, "seconds"),
        ("Training by step", "training loss, with penalties", lambda row: row.get("loss"), "step"),
    ):
        lines = [_line(arm, read, clock) for arm in shown]
        yield caption, plots.curves(plots.Panel(clock, y_label, lines))


def _title(arm: Arm) -> str:
    return f"{arm.metric.replace('_', ' ')} ({arm.direction} is better)"


def _line(arm: Arm, read: Callable[[Row], float | None], clock: str) -> plots.Line:
    rows = (row for run in arm.runs for row in run.record["history"])
    points = [(row["step"], row[clock], y) for row in rows if (y := read(row)) is not None]
    steps = grouped(sorted(p for p in points if math.isfinite(p[2])), lambda point: point[0])
    steps = steps[::-1][:: len(steps) // 500 + 1][::-1]  # A long run's are thinned.
    x = [statistics.fmean(x for _, x, _ in step) for step in steps]
    values = [[y for *_, y in step] for step in steps]
    band = [*map(min, values)], [*map(max, values)]
    return plots.Line(arm.name, x, [*map(statistics.fmean, values)], band)
