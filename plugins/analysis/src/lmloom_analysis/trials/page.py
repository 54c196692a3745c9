"""A trial's report: the verdicts, their evidence, and what a paper would need."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import tomli_w
from matplotlib.figure import Figure

from lmloom_analysis import noise, pages, plots, tables
from lmloom_analysis.trials import summaries, wording
from lmloom_analysis.trials.matching import MATCHES
from lmloom_analysis.trials.wording import Data

_DIFFERENCE = "difference from the baseline"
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
        resource=MATCHES[result["match"]].resource,
        one_size=bool(arms) and len(arms[0][1]) == 1,
        scaling=scaling_uris(result),
        tuning=[(key, [*map(plots.as_uri, each)]) for key, each in _tuning(result)] if arms else [],
    )


def _arms(result: Data) -> list[tuple[str, dict[int, Data]]]:
    """Each arm's name, and its points by the FLOPs that were planned."""
    candidates = [each for each in result["candidates"] if each["sizes"]]
    baseline = {size["flops"]: size["baseline"] for each in candidates for size in each["sizes"]}
    own = [(c["name"], {s["flops"]: s["candidate"] for s in c["sizes"]}) for c in candidates]
    return [("baseline", dict(sorted(baseline.items()))), *own] if own else []


def scaling_uris(result: Data) -> list[str]:
    """Each picture on its own, so that a narrow screen can stack them."""
    if not (arms := _arms(result)):
        return []
    figures = _of_one_size(result) if len(arms[0][1]) == 1 else _of_sizes(result)
    return [plots.as_uri(figure) for figure in figures]


def _label(result: Data) -> str:
    return f"{wording.figure_name(result)} ({result['direction']} is better)"


def _of_one_size(result: Data) -> Iterator[Figure]:
    """Each arm's seeds, and each candidate's paired difference, with their intervals."""
    tops = [(name, points[max(points)]) for name, points in _arms(result)]
    arms = [
        (name, attrs.asdict(noise.estimate(top["values"])))
        for name, top in tops
        if None not in top["values"]
    ]
    gaps = [
        (each["name"], size["difference"])
        for each in result["candidates"]
        for size in each["sizes"]
        if size["difference"]["mean"] is not None
    ]
    if arms:
        yield plots.dots((_label(result), arms), narrow=True)
    if gaps:
        yield plots.dots((_DIFFERENCE, gaps), narrow=True, reference=0)


def _of_sizes(result: Data) -> Iterator[Figure]:
    """Each arm against what was matched, and its paired difference from the baseline."""
    match, arms = MATCHES[result["match"]], _arms(result)
    baseline = {flops: point[match.field] for flops, point in arms[0][1].items()}

    def line(name: str, x: Sequence[float], intervals: Sequence[Data]) -> plots.Line:
        mean, low, high = ([each[key] for each in intervals] for key in ("mean", "low", "high"))
        return plots.Line(name, x, mean, (low, high), marked=True)

    figures = []
    for name, points in arms:
        whole = [point for point in points.values() if None not in point["values"]]
        estimates = [attrs.asdict(noise.estimate(point["values"])) for point in whole]
        figures.append(line(name, [point[match.field] for point in whole], estimates))
    spent = [each for each in baseline.values() if each]
    gaps = [plots.Line("baseline", spent, [0] * len(spent))]
    for each in (each for each in result["candidates"] if each["sizes"]):
        known = [size for size in each["sizes"] if size["difference"]["mean"] is not None]
        x = [baseline[size["flops"]] for size in known]
        gaps.append(line(each["name"], x, [size["difference"] for size in known]))
    unit = "seconds" if match.is_timed else match.noun
    for label, lines in ((_label(result), figures), (_DIFFERENCE, gaps)):
        yield plots.curves(plots.Panel(unit, label, lines, {"xscale": "log"}))


def _tuning(result: Data) -> Iterator[tuple[str, list[Figure]]]:
    arms = _arms(result)
    for key in result["plan"]["tuned"]:
        panels = []
        for flops, baseline in arms[0][1].items():
            lines = [_search(name, points.get(flops, {}), key) for name, points in arms]
            options = {"xscale": "log", "title": wording.amount(baseline, result["match"])}
            if any(line.x for line in lines):
                panels.append(plots.Panel(key, wording.figure_name(result), lines, options))
        if panels:
            yield key, [*map(plots.curves, panels)]


def _search(name: str, point: Data, key: str) -> plots.Line:
    if not (search := point.get("tuned", {}).get(key)):
        return plots.Line(name, [], [])
    pairs = zip(search["tried"], search["values"], strict=True)
    tried = {x: y for x, y in pairs if y is not None}
    best = tried.get(min(tried, key=lambda x: abs(math.log(x / search["best"])), default=0), 0)
    near = {x: y for x, y in tried.items() if abs(y - best) <= _SHOWN_RISE * abs(best)}
    return plots.Line(name, [*near], [*near.values()], marked=True, chosen=search["value"])
