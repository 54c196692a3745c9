"""One page about some runs, with all that it shows inside it."""

import codecs
import contextlib
import itertools
import math
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import tomli_w
from matplotlib.figure import Figure

import lmloom
from lmloom_analysis import plots, tables
from lmloom_analysis.campaigns.improve import CAMPAIGN_FILE, write_report
from lmloom_analysis.comparisons import Arm, comparison
from lmloom_analysis.diagnostics import measures, wording
from lmloom_analysis.diagnostics.baselines import baselines
from lmloom_analysis.metrics import value
from lmloom_analysis.runs import Paths, as_paths
from lmloom_analysis.settings import grouped
from lmloom_analysis.trials import display
from lmloom_analysis.trials.state import TRIAL_FILE, result_in

_PASSAGE = 700  # characters
_DARKEST = 10  # nats
_MOST_LINES = 16
_OF_RANKS = ("runs", "seeds", "verdict")  # columns that say nothing of a single run

Row = Mapping[str, Any]


def report(
    runs: Paths,
    out: str | os.PathLike[str],
    *,
    best_over: str | Sequence[str] = (),
    metric: str | None = None,
    test: bool = False,
    files: measures.Files = None,
    details: int = 6,
    device: str = "auto",
    weights: str = "float32",
    parts: Iterable[type[lmloom.Part]] = (),
) -> Path:
    """Write one page about some runs, a trial or a campaign.

    The first seed of each group's best `details` arms is looked into, on `files` or else on its
    validation split. The page of a single run says how good it is, and whether it overfitted. The
    other options are those of `compare`.
    """
    out, runs = Path(out).expanduser(), as_paths(runs)
    if out.suffix.lower() not in (".html", ".htm"):
        raise lmloom.LmloomError(f"a report is a page, so {out} should end in .html")
    if len(runs) == 1 and (runs[0] / TRIAL_FILE).is_file():
        return display.write_report(result_in(runs[0]), out)
    if len(runs) == 1 and (runs[0] / CAMPAIGN_FILE).is_file():
        return write_report(runs[0], out)
    loading: dict[str, Any] = {"device": device, "weights": weights, "parts": tuple(parts)}
    found = comparison(runs, best_over, metric, test, **loading)
    data = found.as_data()
    every = [arm for group in found.groups for arm in group]
    if len(every) == 1 and len(every[0].runs) == 1 and not data["left_out"]:
        arm = _recipe(every[0]) | (
            _Study(files, alone=True).of(every[0], loading) if details else {}
        )
        answers = _first_questions(every[0], data, arm.get("trained_on") or 0.0)
        return tables.write_page("run.html", out, darkest=_DARKEST, **answers, arm=arm)
    groups = [
        {
            "table": table,
            "ranking": plots.as_uri(ranking([group])),
            "curves": [(name, plots.as_uri(f)) for name, f in learning_curves(group)],
        }
        for group, table in zip(found.groups, tables.tables(data), strict=True)
    ]
    arms = [
        _recipe(arm) | (_Study(files).of(arm, loading) if rank < details else {})
        for group in found.groups
        for rank, arm in enumerate(group)
    ]
    shown = {"groups": groups, "remarks": tables.remarks(data), "arms": arms, "darkest": _DARKEST}
    return tables.write_page("report.html", out, title=out.stem, **shown)


def _first_questions(arm: Arm, data: Row, trained_on: float) -> dict[str, Any]:
    """What the page of a single run begins with, as far as its record tells."""
    record, (header, cells), metric = arm.first.record, tables.tables(data)[0], arm.metric
    history, is_plain = record["history"], record["spec"]["objective"]["type"] == "mle"
    lines = [
        _line(attrs.evolve(arm, name=name), read, "step")
        for name, read in (
            ("training", lambda row: row.get("loss")),
            ("validation", wording.validation_loss),
        )
    ]
    figures = {
        name: cell for name, cell in zip(header, cells, strict=True) if name not in _OF_RANKS
    }
    others = {k.replace("_", " "): v for k, v in arm.first.figures.items() if k != metric}
    return {
        "title": Path(arm.first.path).resolve().name,
        "results": figures | {k: f"{v:,.4g}" for k, v in others.items() if isinstance(v, float)},
        "remarks": [*tables.remarks(data)],
        "overfitting": wording.overfitting(history, comparable=is_plain, trained_on=trained_on),
        "kept": max((row["step"] for row in history if row.get("best")), default=None),
        "curves": plots.as_uri(plots.curves(plots.Panel("step", "loss", lines))),
    }


def _recipe(arm: Arm) -> dict[str, Any]:
    record = arm.first.record
    plugins = {part["plugin"]: part for part in record["parts"]}
    return {
        "name": arm.name,
        "run": arm.first.path,
        "seeds": [run.seed for run in arm.runs],
        "spec": tomli_w.dumps(record["spec"]),
        "record": record,
        "plugins": [plugins[name] for name in sorted(plugins)],
    }


class _Study:
    """What one model can show. Whatever it cannot is `missing`, with the reason."""

    def __init__(self, files: measures.Files, *, alone: bool = False) -> None:
        self.files, self.alone = files, alone
        self.found: dict[str, Any] = {"missing": [], "figures": []}

    def of(self, arm: Arm, loading: dict[str, Any]) -> dict[str, Any]:
        with self._trying("the model"), warnings.catch_warnings(action="ignore"):
            model = lmloom.load(arm.first.path, **loading)
            if model.spec.head.outputs == "tokens":
                with self._trying("the passage"):
                    self._passage(model)
                if model.spec.objective.decoder or not model.spec.objective.masked:
                    with self._trying("samples"):
                        self._samples(model)
                if not model.spec.objective.masked:
                    self._diagnostics(model)
                    if self.alone:
                        with self._trying("the baselines"):
                            self._baselines(model)
            if model.spec.task and model.spec.objective.answers == 1:
                with self._trying("predictions"):
                    self._predictions(model)
        return self.found

    @contextlib.contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except lmloom.LmloomError as error:
            self.found["missing"].append(f"Not shown, {what}: {error}")

    def _baselines(self, model: lmloom.Model) -> None:
        rows = baselines(model)
        bits = {name: row["bits_per_byte"] for name, row in rows.items()}
        ranked = sorted(bits, key=bits.__getitem__)
        self.found["baselines"] = [(wording.METHODS[name], bits[name], name) for name in ranked]
        self.found["standing"] = wording.standing(bits["model"], bits["kneser-ney"])
        self.found["sampled"] = rows["kneser-ney"]["training_share"] < 1
        self.found["trained_on"] = rows["model"].get("trained_on")

    def _predictions(self, model: lmloom.Model) -> None:
        inputs = [example.texts for example in itertools.islice(model.examples(self.files), 3)]
        if model.spec.head.outputs == "tags":
            inputs = [(" ".join(words),) for words in inputs]
        answers = model.predict([given if len(given) > 1 else given[0] for given in inputs])
        self.found["predictions"] = list(zip(inputs, answers, strict=True))

    def _passage(self, model: lmloom.Model) -> None:
        passages, room = [], _PASSAGE
        for passage in model.passages(self.files):
            passages.append(passage[:room])
            room -= len(passage)
            if room <= 0:
                break
        scores = model.score(passages, eos=False)
        self.found["passage"] = [list(_coloured(model.tokenizer, score)) for score in scores]
        self.found["pseudo"] = model.spec.objective.masked
        words = [i for score in scores for i in score.ids if i != model.tokenizer.unknown]
        spelled = map(model.tokenizer.spelling, words)
        for symbol in sorted(dict.fromkeys(spelled), key=lambda s: -sum(map(str.isalpha, s)))[:4]:
            with contextlib.suppress(lmloom.LmloomError):  # Alone, it may be read otherwise.
                nearest = measures.neighbors(model, symbol, top=6)
                self.found.setdefault("neighbors", []).append(nearest)

    def _samples(self, model: lmloom.Model) -> None:
        self.found["samples"] = model.generate(
            [""] * 3, max_tokens=80, seed=0, model_defaults=False
        )

    def _diagnostics(self, model: lmloom.Model) -> None:
        found, figures = self.found, self.found["figures"]
        found["tightness"] = ends = measures.tightness(model, samples=32)
        figures.append(("Samples that have ended", plots.as_uri(measures.plot_tightness(ends))))
        with self._trying("gradients"):
            norms = measures.gradients(model, self.files)
            figures.append(
                ("The gradient back in time", plots.as_uri(measures.plot_gradients(norms)))
            )
        with self._trying("exposure"):
            sides = measures.exposure(model, self.files)
            for measure in measures.MEASURES:
                figure = measures.plot_exposure(sides, [measure])
                figures.append((f"Exposure: {measure}", plots.as_uri(figure)))


def _coloured(tokenizer: lmloom.Tokenizer, score: lmloom.Score) -> Iterator[tuple[str, float]]:
    """Each token's text and surprisal. The tokens that spell one character share a span."""
    characters, nats = codecs.getincrementaldecoder("utf-8")("replace"), 0.0
    for place, log_prob in enumerate(score.log_probs):
        before = score.ids[max(place - 1, 0) : place]  # It decides whether a space comes between.
        both = tokenizer.decode_bytes([*before, score.ids[place]])
        nats -= log_prob
        if text := characters.decode(both[len(tokenizer.decode_bytes(before)) :]):
            yield text, nats
            nats = 0.0


def ranking(groups: Sequence[Sequence[Arm]]) -> Figure:
    """Draw each arm's validation figure, with its interval."""
    panels = []
    for group in groups:
        rows = [(arm.name, attrs.asdict(arm.validation)) for arm in group[: 2 * _MOST_LINES]]
        panels.append((f"validation {_title(group[0])}", rows))
    return plots.dots(*panels)


def learning_curves(group: Sequence[Arm]) -> Iterator[tuple[str, Figure]]:
    """Draw each arm's mean over seeds, in a band from the lowest to the highest."""
    metric, shown = group[0].metric, group[:_MOST_LINES]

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
    points = [(row["step"], row[clock], read(row)) for row in rows]
    known = sorted((step, x, y) for step, x, y in points if y is not None and math.isfinite(y))
    steps = grouped(known, lambda point: point[0])
    steps = steps[::-1][:: len(steps) // 500 + 1][::-1]  # A long run's are thinned.
    x = [statistics.fmean(x for _, x, _ in step) for step in steps]
    values = [[y for *_, y in step] for step in steps]
    band = [*map(min, values)], [*map(max, values)]
    return plots.Line(arm.name, x, [*map(statistics.fmean, values)], band)
