"""Pictures, drawn with no window and none of pyplot's global state."""

import base64
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import matplotlib
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

import lmloom
from lmloom_analysis.folders import write_file
from lmloom_analysis.settings import printable, scientific

# Okabe and Ito's, which stay apart for readers with any colour vision.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999999")
_PANEL = (4.4, 3.1)  # inches
_LETTERS = 46  # in a line of a label


@attrs.frozen
class Line:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None
    marked: bool = False
    joined: bool = True
    chosen: float | None = None  # an x to point at


@attrs.frozen
class Panel:
    x_label: str
    y_label: str
    lines: Sequence[Line]
    options: Mapping[str, Any] = attrs.Factory(dict)  # for `Axes.set`


def curves(*panels: Panel) -> Figure:
    """Draw panels side by side, over the legend of the first."""
    names = [label(line.name) for line in panels[0].lines if line.name]
    columns = max(int(len(panels) * 50 / (max(map(len, names), default=0) + 8)), 1)
    height = _PANEL[1] + 0.22 * sum(name.count("\n") + 1 for name in names) / columns
    figure = Figure((_PANEL[0] * len(panels), height), layout="constrained")
    handles = []
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        styles = itertools.cycle(itertools.product(("-", "--", ":"), COLOURS))
        for line, (dashes, colour) in zip(panel.lines, styles, strict=False):
            marker = "." if line.marked else ""
            if len(line.x) < 2 or not line.joined:
                marker = "o"
            style = dashes if line.joined else "none"
            handles += axes.plot(line.x, line.y, linestyle=style, color=colour, marker=marker)
            if line.chosen:
                on_axis = axes.get_xaxis_transform()
                axes.plot(line.chosen, 0.03, "^", color=colour, transform=on_axis)
            if line.band and (line.marked or len(line.x) < 2):  # A band needs two points.
                axes.vlines(line.x, *line.band, color=colour, linewidth=1)
                for ends in line.band:
                    axes.plot(line.x, ends, "_", color=colour, markersize=8)
            elif line.band:
                axes.fill_between(line.x, *line.band, color=colour, alpha=0.18, linewidth=0)
        _finish(axes, panel.x_label, panel.y_label).set(**panel.options)
        if axes.get_xscale() == "log":
            _label_plainly(axes)
    if names:
        handles = handles[: len(names)]
        figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def dots(
    *groups: tuple[str, Sequence[tuple[str, Mapping[str, Any]]]],
    narrow: bool = False,
    reference: float | None = None,
) -> Figure:
    """Draw each group's label and its rows: a name, and a `mean` that may have an interval.

    A `narrow` figure fits a phone. A line is drawn at the `reference`.
    """
    width, letters = (_PANEL[0] * 1.15, 22) if narrow else (_PANEL[0] * 1.5, _LETTERS)
    heights = [0.4 * len(rows) + 0.75 for _, rows in groups]
    figure = Figure((width, sum(heights)), layout="constrained")
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(grid, groups, strict=True):
        for y, (_, row) in enumerate(rows):
            if row.get("low") is not None:
                axes.plot([row["low"], row["high"]], [y, y], color=COLOURS[0], alpha=0.35, lw=5)
            seeds = row.get("values", ())
            axes.plot(seeds, [y] * len(seeds), "|", color=COLOURS[6])
            axes.plot(row["mean"], y, "o", color=COLOURS[0])
        axes.set_yticks(range(len(rows)), [label(name, letters) for name, _ in rows])
        axes.locator_params("x", nbins=4)
        if reference is not None:
            axes.axvline(reference, color=COLOURS[7], linewidth=1)
        _finish(axes, title, "").set_ylim(len(rows) - 0.5, -0.5)
    return figure


def _finish(axes: Axes, x_label: str, y_label: str) -> Axes:
    axes.set(xlabel=label(x_label), ylabel=label(y_label))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _label_plainly(axes: Axes) -> None:
    """On a short logarithmic axis, matplotlib's own labels run into each other."""
    low, high = axes.get_xlim()
    decades = math.log10(high / low)
    if decades < 0.7:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    else:
        subs = (1, 2, 5) if decades < 1.5 else (1, 3) if decades < 2.5 else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=subs, numticks=7))
    axes.xaxis.set_major_formatter(lambda x, _: scientific(x, "g"))
    axes.minorticks_off()


def label(name: str, letters: int = _LETTERS) -> str:
    """Fit a label on two lines, and escape the dollars that matplotlib reads as mathematics."""
    text = printable(name)
    if len(text) > 2 * letters:  # Names often differ only at their ends.
        text = f"{text[: letters - 1]}…{text[-letters:]}"
    lines = textwrap.wrap(text, letters)
    if len(lines) > 2:
        lines = [text[:letters], text[letters:]]
    return "\n".join(lines).replace("$", r"\$")


def refuse_if_unknown_format(path: Path) -> None:
    known = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # It would need LaTeX.
    if path.suffix[1:].lower() not in known:
        raise lmloom.LmloomError(f"cannot tell the format of {path}. End it in .png, .svg or .pdf.")


def save(figure: Figure, path: Path) -> None:
    refuse_if_unknown_format(path)
    write_file(path, _rendered(figure, path.suffix[1:]))


def as_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(_rendered(figure, "svg")).decode()


def _rendered(figure: Figure, kind: str) -> bytes:
    """In SVG the text stays text, so the reader's own fonts supply any script."""
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format=kind, dpi=150)
    return content.getvalue()
