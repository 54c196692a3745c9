"""A comparison's data as tables. Whatever a name holds, it stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from lmloom_analysis.metrics import grouped
from lmloom_analysis.noise import CONFIDENCE
from lmloom_analysis.settings import is_number, printable, scientific, shown

Data = Mapping[str, Any]
Table = list[list[str]]  # The first row is the header.

_NAME_SHARE = 0.3  # of a terminal's width

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}",
}  # fmt: skip


def tables(data: Data) -> list[Table]:
    """One for each group of arms, for people to read."""
    alike = len({str(arm["settings"]) for arm in data["arms"]}) < len(data["arms"])
    placed = alike or not any(arm["settings"] for arm in data["arms"])
    result = []
    for group in grouped(data["arms"], lambda arm: arm["group"]):
        rows = [_cells(arm, placed) for arm in group]
        filled = dict.fromkeys(key for row in rows for key in row)
        header = [key for key in filled if any(row.get(key) is not None for row in rows)]
        result.append(
            [header, *([printable(shown(row.get(key))) for key in header] for row in rows)]
        )
    return result


def _cells(arm: Data, placed: bool) -> dict[str, str | None]:
    metric, paired = arm["metric"].replace("_", " "), arm["paired_difference"]
    return {
        **({"runs": arm["folder"]} if placed else {}),
        **{printable(key): shown(value) for key, value in arm["settings"].items()},
        "seeds": str(len(arm["seeds"])),
        "parameters": f"{arm['parameters']:,}",
        "FLOPs": scientific(arm["flops"]) if arm["flops"] else None,
        "time": f"{arm['seconds']:,.{int(arm['seconds'] < 10)}f} s",
        metric: _interval(arm["validation"]),
        **({f"test {metric}": _interval(arm["test"])} if "test" in arm else {}),
        "paired gap": paired and _interval(paired),
        "verdict": arm["verdict"],
        **{printable(name): _interval(figure) for name, figure in _benchmarks(arm)},
    }


def _benchmarks(arm: Data) -> Iterator[tuple[str, Data]]:
    for task, figures in arm["benchmarks"].items():
        yield from ((f"{task} {name}", figure) for name, figure in figures.items())


def _interval(estimate: Data) -> str:
    mean, high = estimate["mean"], estimate["high"]
    digits = 4 if abs(mean) < 1 else 3 if abs(mean) < 10 else 1
    return f"{mean:.{digits}f}" + ("" if high is None else f" ± {high - mean:.{digits}f}")


def of_runs(runs: Sequence[Data]) -> Table:
    def cells(run: Data) -> list[str]:
        if run["error"]:
            return ["", "", "", run["error"].replace(f"{run['folder']}/", "")]
        return [
            f"{run['step']:,}" + (f" of {run['steps']:,}" if run["steps"] else ""),
            str(timedelta(seconds=round(run["seconds"]))),
            run["updated"][:16].replace("T", " "),
            "" if run["value"] is None else f"{run['metric']} {run['value']:.4f}",
        ]

    rows = ([*map(printable, [run["folder"], run["state"], *cells(run)])] for run in runs)
    return [["run", "state", "step", "time", "updated", "best on validation"], *rows]


def remarks(data: Data) -> Iterator[str]:
    if any(arm["validation"]["high"] is not None for arm in data["arms"]):
        yield f"Validation figures: the mean over seeds, and its {CONFIDENCE:.0%} interval."
    yield from map(printable, data["notes"])
    for each in data["left_out"]:
        reason = each["reason"].replace(f"{each['folder']}/", "")
        yield printable(f"Left out as {each['state']}: {each['folder']}: {reason}")


def aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def fitted(table: Table, width: int) -> list[str]:
    """Aligned within a width. Long names wrap, and the columns left over go in a table below."""
    if max(map(len, lines := aligned(table))) <= width:
        return lines
    names = [textwrap.wrap(row[0], max(int(width * _NAME_SHARE), 8)) or [""] for row in table]

    def block(columns: Sequence[int]) -> list[str]:
        rows = []
        for (first, *rest), row in zip(names, table, strict=True):
            rows.append([first, *(row[column] for column in columns)])
            rows += [[f" {line}", *[""] * len(columns)] for line in rest]
        return aligned(rows)

    blocks: list[list[int]] = [[]]
    for column in range(1, len(table[0])):
        if blocks[-1] and max(map(len, block([*blocks[-1], column]))) > width:
            blocks.append([])
        blocks[-1].append(column)
    return [line for columns in blocks for line in ("", *block(columns))][1:]


def as_markdown(data: Data) -> str:
    notes = "\n".join(f"- {_markdown(remark)}" for remark in remarks(data))
    return "\n\n".join([*map(markdown_table, tables(data)), notes]).rstrip() + "\n"


def markdown_table(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in table)
    return "\n".join([header, "|" + "---|" * len(table[0]), *rows])


def latex_table(table: Table) -> str:
    """It needs booktabs."""
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table)
    lines = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", *lines, r"\end{tabular}"])


def _latex(text: str) -> str:
    escaped = re.sub(r"[\\~^<>|&%$#_{}]", lambda c: _LATEX.get(c[0], f"\\{c[0]}"), text)
    return re.sub(r"^(?=[\[*])", "{}", re.sub(r"(?<![\w.])-(?=\d)", "$-$", escaped))


def _markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_csv(data: Data) -> str:
    """A row for each arm, and one for each run that is left out. Numbers are in full."""
    rows = [_record(arm) for arm in data["arms"]]
    rows += [{"name": each["folder"], "verdict": each["state"]} for each in data["left_out"]]
    header = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_inert(header))
    writer.writerows(_inert([row.get(key) for key in header]) for row in rows)
    return text.getvalue()


def _record(arm: Data) -> dict[str, Any]:
    splits = [split for split in ("validation", "test") if split in arm]
    paired = arm["paired_difference"] or {}
    return {
        **{key: arm[key] for key in ("group", "name")},
        **arm["settings"],
        "seeds": len(arm["seeds"]),
        **{key: arm[key] for key in ("parameters", "tokens", "seconds", "metric")},
        **{
            f"{split}_{key}": arm[split][key] for split in splits for key in ("mean", "low", "high")
        },
        **{key: arm[key] for key in ("difference", "p_value", "verdict", "flops")},
        **{f"paired_{key}": paired.get(key) for key in ("mean", "low", "high")},
        **{name: figure["mean"] for name, figure in _benchmarks(arm)},
    }


def _inert(row: Sequence[Any]) -> Iterator[Any]:
    """A spreadsheet would run a cell that starts like a formula."""
    for cell in row:
        if cell is None or is_number(cell):
            yield cell
        else:
            yield re.sub(r"^(?=\s*[=+@-])", "'", printable(shown(cell)))
