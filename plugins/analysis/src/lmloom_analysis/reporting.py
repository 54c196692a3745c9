"""One page about some runs, with all that it shows inside it."""

import codecs
import contextlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tomli_w

import lmloom
from lmloom_analysis import learning, pages, plots, tables
from lmloom_analysis.arms import Arm
from lmloom_analysis.comparing import comparison
from lmloom_analysis.diagnostics import exposure, gradients, neighbors, texts, tightness
from lmloom_analysis.runs import Paths
from lmloom_analysis.trials import page
from lmloom_analysis.trials.ledger import LEDGER, result_in

_PASSAGE = 700  # characters
_DARKEST = 10  # nats


def report(
    runs: Paths,
    out: str | os.PathLike[str],
    *,
    best_over: str | Sequence[str] = (),
    metric: str | None = None,
    test: bool = False,
    files: texts.Files = None,
    details: int = 6,
    device: str = "auto",
    weights: str = "float32",
    parts: Iterable[type[lmloom.Part]] = (),
) -> Path:
    """Write the page. Of each group's best `details` arms, the first seed is looked into.

    They read `files`, or else their validation split. The other options are those of `compare`.
    A trial has a page of its own.
    """
    if (out := Path(out).expanduser()).suffix.lower() not in (".html", ".htm"):
        raise lmloom.LmloomError(f"a report is a page, so {out} should end in .html")
    runs = [Path(p).expanduser() for p in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if len(runs) == 1 and (runs[0] / LEDGER).is_file():
        return page.write(result_in(runs[0]), out)
    loading: dict[str, Any] = {"device": device, "weights": weights, "parts": tuple(parts)}
    found = comparison(runs, best_over, metric, test, **loading)
    data = found.as_data()
    groups = [
        {
            "table": table,
            "ranking": plots.as_uri(learning.ranking([group])),
            "curves": [(name, plots.as_uri(f)) for name, f in learning.learning_curves(group)],
        }
        for group, table in zip(found.groups, tables.tables(data), strict=True)
    ]
    arms = [
        _recipe(arm) | (_Study(files).of(arm, loading) if rank < details else {})
        for group in found.groups
        for rank, arm in enumerate(group)
    ]
    shown = {"groups": groups, "remarks": tables.remarks(data), "arms": arms, "darkest": _DARKEST}
    return pages.write("report.html", out, title=out.stem, **shown)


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

    def __init__(self, files: texts.Files) -> None:
        self.files = files
        self.found: dict[str, Any] = {"missing": [], "figures": []}

    def of(self, arm: Arm, loading: dict[str, Any]) -> dict[str, Any]:
        with self._trying("the model"), warnings.catch_warnings(action="ignore"):
            model = lmloom.load(arm.first.path, **loading)
            if model.spec.head.outputs == "tokens":
                with self._trying("the passage"):
                    self._passage(model)
                if not model.spec.objective.masked:
                    self._diagnostics(model)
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

    def _predictions(self, model: lmloom.Model) -> None:
        inputs = [each.texts for each in itertools.islice(model.examples(self.files), 3)]
        if model.spec.head.outputs == "tags":
            inputs = [(" ".join(words),) for words in inputs]
        answers = model.predict([each if len(each) > 1 else each[0] for each in inputs])
        self.found["predictions"] = list(zip(inputs, answers, strict=True))

    def _passage(self, model: lmloom.Model) -> None:
        passages, room = [], _PASSAGE
        for passage in model.passages(self.files):
            passages.append(passage[:room])
            if (room := room - len(passage)) <= 0:
                break
        scores = model.score(passages, eos=False)
        self.found["passage"] = [list(_coloured(model.tokenizer, score)) for score in scores]
        self.found["pseudo"] = model.spec.objective.masked
        words = [i for score in scores for i in score.ids if i != model.tokenizer.unknown]
        spelled = map(model.tokenizer.spelling, words)
        for symbol in sorted(dict.fromkeys(spelled), key=lambda s: -sum(map(str.isalpha, s)))[:4]:
            with contextlib.suppress(lmloom.LmloomError):  # Alone, it may be read otherwise.
                nearest = neighbors.neighbors(model, symbol, top=6)
                self.found.setdefault("neighbors", []).append(nearest)

    def _diagnostics(self, model: lmloom.Model) -> None:
        found, figures = self.found, self.found["figures"]
        found["samples"] = model.generate([""] * 3, max_tokens=80, seed=0, model_defaults=False)
        found["tightness"] = ends = tightness.tightness(model, samples=32)
        figures.append(("Samples that have ended", plots.as_uri(tightness.plot(ends))))
        with self._trying("gradients"):
            norms = gradients.gradients(model, self.files)
            figures.append(("The gradient back in time", plots.as_uri(gradients.plot(norms))))
        with self._trying("exposure"):
            sides = exposure.exposure(model, self.files)
            for measure in exposure.MEASURES:
                figure = exposure.plot(sides, [measure])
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
