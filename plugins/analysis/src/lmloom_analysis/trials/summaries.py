"""A trial's plan and its result as tables, and as a terminal shows them."""

import shutil
import statistics
import sys
import textwrap
from collections.abc import Iterator, Sequence
from datetime import timedelta

from lmloom_analysis.settings import printable, scientific
from lmloom_analysis.tables import Table, aligned, fitted
from lmloom_analysis.trials.matching import MATCHES
from lmloom_analysis.trials.wording import Data, counted, figure_name, signed


def plan(data: Data) -> Iterator[str]:
    arms, seeds, jobs = (counted(data[f"{noun}s"], noun) for noun in ("arm", "seed", "job"))
    yield f"The plan for {data['budget']} is to tune {arms}, and measure them on {seeds}."
    if data["match"] != "flops":
        yield f"Each gets the baseline's {MATCHES[data['match']].noun}."
    rows = [
        [
            _flops(size["flops"]),
            *(f"{size[key]:,}" for key in ("parameters", "tokens", "steps")),
        ]
        for size in data["sizes"]
    ]
    header = ["FLOPs", "parameters", "tokens", "steps"]
    yield from (f"  {line}" for line in aligned([header, *rows]))
    left = timedelta(seconds=round(data["seconds"]))
    yield f"With {jobs} of {counted(data['threads'], 'thread')}, that should take {left} more."


def summary(result: Data) -> Iterator[str]:
    """For a terminal, with the verdicts last, where the eye is."""
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000

    def wrapped(head: str, text: str) -> list[str]:
        lines = {"initial_indent": head, "subsequent_indent": " " * len(head)}
        width = min(columns, 110) if sys.stdout.isatty() else columns
        return textwrap.wrap(printable(text), width, break_on_hyphens=False, **lines)  # type: ignore[arg-type]

    yield from ["", *fitted(table(result), columns), ""]
    for note in result["notes"]:
        yield from wrapped("- ", note)
    for each in result["candidates"]:
        yield from ["", *wrapped(f"{each['verdict']}: ".ljust(9), each["sentence"])]
    yield from ["", printable(f"The report is {result['report']}.")]


def table(result: Data) -> Table:
    """Each arm at the largest size: its verdict first, then its figures, and what it spent."""
    name, rows = figure_name(result), list[dict[str, str]]()
    baseline: list[dict[str, str]] = []
    for each in result["candidates"]:
        row = {"arm": each["name"], "verdict": each["verdict"]}
        if each["sizes"]:
            top, test = each["sizes"][-1], each["test"]
            baseline = [{"arm": "baseline"} | _cells(top, test, "baseline", name)]
            row |= _cells(top, test, "candidate", name) | {"difference": signed(top["difference"])}
            row |= {"test difference": signed(test["difference"])} if test else {}
            row |= (
                {"multiplier": _ratio(each["multiplier"])}
                if any(each["multiplier"].values())
                else {}
            )
        rows.append(row)
    rows = baseline + rows
    order = ["arm", "verdict", name, "difference", "multiplier", f"test {name}", "test difference"]
    order += ["lr", "parameters", "steps", "tokens", "FLOPs"]
    order += ["seconds"] if result["match"] == "time" else []
    header = [key for key in order if any(key in row for row in rows)]
    return [header, *([printable(row.get(key, "")) for key in header] for row in rows)]


def _cells(size: Data, test: Data | None, arm: str, name: str) -> dict[str, str]:
    def mean(values: Sequence[float]) -> str:
        return "diverged" if None in values else f"{statistics.fmean(values):.4f}"

    point = size[arm]
    return {
        "lr": f"{point['lr']:g}" if point["lr"] else "-",
        **{key: f"{point[key]:,}" for key in ("parameters", "steps", "tokens")},
        "FLOPs": _flops(point["flops"], ".2e"),
        "seconds": f"{point['seconds']:.3g}",
        name: mean(point["values"]),
        **({f"test {name}": mean(test[arm])} if test else {}),
    }


def _flops(count: float | None, style: str = ".1e") -> str:
    return scientific(count, style) if count else "-"


def _ratio(interval: Data) -> str:
    mean, low, high = (interval[key] and f"{interval[key]:.2f}" for key in ("mean", "low", "high"))
    span = f"{low} to {high}" if low and high else f"over {low}" if low else f"under {high}"
    return f"{mean} ({span})" if mean else span
