"""A trial's report: the verdicts, their evidence, and what a paper would need."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import tomli_w
from matplotlib.figure import Figure

from lmloom_analysis import pages, plots, tables
from lmloom_analysis.settings import scientific
from lmloom_analysis.trials import summaries, wording
from lmloom_analysis.trials.wording import Data

_SHOWN_RISE = 0.15  # of the best figure. A rate that nearly diverged would flatten the rest.


def write(result: Data, out: Path) -> Path:
    table, arms = summaries.table(result), _arms(result)
    return pages.write(
        "trial.html",
        out,
        result=result,
        table=table,
        markdown=tables.markdown_table(table),
        latex=tables.latex_table(table),
        spec=tomli_w.dumps(result["spec"]),
        scaling=scaling_uri(result),
        tuning=[(key, plots.as_uri(figure)) for key, figure in _tuning(result)] if arms else [],
    )


def _arms(result: Data) -> list[tuple[str, dict[int, Data]]]:
    """Each arm's name, and its points by the FLOPs that were planned."""
    candidates = [each for each in result["candidates"] if each["sizes"]]
    baseline = {size["flops"]: size["baseline"] for each in candidates for size in each["sizes"]}
    own = [(c["name"], {s["flops"]: s["candidate"] for s in c["sizes"]}) for c in candidates]
    return [("baseline", dict(sorted(baseline.items()))), *own] if own else []


def scaling_uri(result: Data) -> str:
    """It is empty if no candidate could be judged."""
    return plots.as_uri(scaling(result)) if _arms(result) else ""


def scaling(result: Data) -> Figure:
    """Each arm against its compute and its time, and its paired difference from the baseline."""

    def against(cost: str) -> Iterator[plots.Line]:
        for name, points in _arms(result):
            whole = [each for each in points.values() if None not in each["values"]]
            x, values = [each[cost] for each in whole], [each["values"] for each in whole]
            band = [*map(min, values)], [*map(max, values)]
            yield plots.Line(name, x, [*map(statistics.fmean, values)], band, marked=True)

    def gaps() -> Iterator[plots.Line]:
        sizes = [size["flops"] for size in result["plan"]["sizes"]]
        yield plots.Line("", sizes, [0] * len(sizes))
        for each in (each for each in result["candidates"] if each["sizes"]):
            known = [size for size in each["sizes"] if size["difference"]["mean"] is not None]
            mean, low, high = ([s["difference"][k] for s in known] for k in ("mean", "low", "high"))
            yield plots.Line("", [size["flops"] for size in known], mean, (low, high), marked=True)

    name = f"{wording.figure_name(result)} ({result['direction']} is better)"
    log = {"xscale": "log"}
    return plots.curves(
        plots.Panel("FLOPs", name, [*against("flops")], log),
        plots.Panel("seconds", name, [*against("seconds")], log),
        plots.Panel("FLOPs", "difference from the baseline", [*gaps()], log),
    )


def _tuning(result: Data) -> Iterator[tuple[str, Figure]]:
    arms = _arms(result)
    for key in result["plan"]["tuned"]:
        panels = []
        for flops in arms[0][1]:
            lines = [_search(name, points.get(flops, {}), key) for name, points in arms]
            options = {"xscale": "log", "title": f"{scientific(flops)} FLOPs"}
            panels.append(plots.Panel(key, wording.figure_name(result), lines, options))
        if any(line.x for panel in panels for line in panel.lines):
            yield key, plots.curves(*panels)


def _search(name: str, point: Data, key: str) -> plots.Line:
    if not (search := point.get("tuned", {}).get(key)):
        return plots.Line(name, [], [])
    pairs = zip(search["tried"], search["values"], strict=True)
    tried = {x: y for x, y in pairs if y is not None}
    best = tried.get(min(tried, key=lambda x: abs(math.log(x / search["best"])), default=0), 0)
    near = {x: y for x, y in tried.items() if abs(y - best) <= _SHOWN_RISE * abs(best)}
    return plots.Line(name, [*near], [*near.values()], marked=True, chosen=search["value"])
