"""The runs that some paths name, as far as they can be read."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis.ledger import LEDGER, Entry, read_ledger
from lmloom_analysis.settings import flatten, shown
from lmloom_analysis.trials import ledger as trial_ledger

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_CHANGED_BY = "changed_by_"  # and a callback's name, in a run's history


@attrs.frozen(eq=False)
class Run:
    """A finished run. `record` is from `lmloom.read_run`, and `cell` is what its sweep varies."""

    path: Path
    record: dict[str, Any]
    settings: dict[str, Any]
    figures: dict[str, Any]
    sweep: Path | None
    cell: dict[str, Any]
    shows_flops: bool = True

    @property
    def seed(self) -> int:
        return int(self.record["spec"].get("seed", 0))

    @property
    def spent(self) -> dict[str, float]:
        """It has no FLOPs if they were not counted."""
        known = self.record | self.record["history"][-1]
        keys = ["parameters", "tokens", "seconds"] + (["flops"] if self.shows_flops else [])
        return {key: known[key] for key in keys if key in known}

    @property
    def directions(self) -> dict[str, str]:
        """Any run shows the direction of the figure that it was trained for."""
        return {self.record["metric"]: "higher", "loss": "lower", **self.record["directions"]}

    @property
    def benchmarks(self) -> dict[str, dict[str, float]]:
        """What `lmloom benchmark` has kept, unless the run has changed since."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            kept = json.loads((self.path / "benchmark.json").read_bytes())
            if kept["format"] == 1 and kept["after"] == self.record["history"][-1]:
                return {
                    task: {k: math.inf if v is None else float(v) for k, v in figures.items()}
                    for task, figures in kept["results"].items()
                }
        return {}

    @property
    def code(self) -> list[str]:
        """The versions and the sources of its plugins, and the code of the user's own parts."""
        plugins = {f"{p['plugin']} {p['version']} {p['source_hash']}" for p in self.record["parts"]}
        own = [v for k, v in self.record["code"].items() if not k.startswith("callback")]
        return [*sorted(plugins), *own, *map(str, self.record["code_changes"])]


@attrs.frozen
class LeftOut:
    """`state` is "unfinished", "failed", "damaged", "unmeasured" or "repeated"."""

    folder: str
    state: str
    reason: str


def read_runs(paths: Paths) -> tuple[list[Run], list[LeftOut]]:
    named = [paths] if isinstance(paths, str | os.PathLike) else paths
    unique = {os.path.realpath(path): path for path in (Path(p).expanduser() for p in named)}
    for path in unique.values():
        if not path.exists():
            raise lmloom.LmloomError(f"there is no folder {path}")
    texts: dict[str, str] = {}
    found = [each for path in unique.values() for each in _read_folder(path, texts)]
    return [r for r in found if isinstance(r, Run)], [r for r in found if isinstance(r, LeftOut)]


def _read_folder(path: Path, texts: dict[str, str]) -> Iterator[Run | LeftOut]:
    """A sweep, a run, or a folder of those. Of a trial, it is the largest runs."""
    is_trial = (path / trial_ledger.LEDGER).is_file()
    if is_trial and not trial_ledger.Ledger.read(path).result:
        yield from _read_unfinished_trial(path, texts)
    elif is_trial:
        candidates = trial_ledger.result_in(path)["candidates"]
        tops = [top for each in candidates for top in each["sizes"][-1:]]
        names = (
            run for top in tops for arm in ("baseline", "candidate") for run in top[arm]["runs"]
        )
        yield from (_read(path.joinpath(*Path(n).parts[-2:]), texts) for n in dict.fromkeys(names))
    elif (path / LEDGER).is_file():
        try:
            yield from (_read(path / e.folder, texts, path, e) for e in read_ledger(path))
        except lmloom.LmloomError as error:
            yield LeftOut(str(path), "damaged", str(error))
    elif inner := sorted(
        {f.parent for name in (LEDGER, "manifest.json") for f in path.glob(f"*/{name}")}
    ):
        yield from (each for folder in inner for each in _read_folder(folder, texts))
    else:
        yield _read(path, texts)


def _read_unfinished_trial(path: Path, texts: dict[str, str]) -> Iterator[Run | LeftOut]:
    """The measured runs of its largest size that has a finished one. Tuning keeps no runs."""
    yield LeftOut(str(path), "unfinished", "the trial has no verdicts yet. Run it again to go on.")
    folders = sorted(file.parent for file in path.glob("[0-9].[0-9]e[0-9]*/*/manifest.json"))
    found = {folder: _read(folder, texts) for folder in folders}
    sizes = [folder.parent for folder, run in found.items() if isinstance(run, Run)]
    largest = max(sizes, key=lambda size: float(size.name), default=None)
    yield from (run for folder, run in found.items() if largest in (None, folder.parent))


def _read(
    path: Path, texts: dict[str, str], sweep: Path | None = None, entry: Entry | None = None
) -> Run | LeftOut:
    if entry and entry.error:
        return LeftOut(str(path), "failed", entry.error)
    if entry and not path.exists():
        return LeftOut(str(path), "unfinished", "it has not been started")
    try:
        record = lmloom.read_run(path)
    except lmloom.LmloomError as error:
        return LeftOut(str(path), "damaged", str(error))
    history = record["history"]
    if not record["finished"]:
        step = history[-1]["step"] if history else 0
        return LeftOut(str(path), "unfinished", f"it is at step {step:,}")
    if entry and entry.experiment != record["experiment"]:
        return LeftOut(str(path), "unfinished", "it is from before the sweep was changed")
    if not (run := run_of(path, record)).figures:
        return LeftOut(str(path), "unmeasured", "it has no validation figures")
    settings = run.settings
    for split, fingerprint in record["data"].items():  # A text is known by its content.
        name, key = Path(shown(settings.get(f"data.{split}"))).name, f"data.{split}"
        short = hashlib.sha256(fingerprint.encode()).hexdigest()[:4]
        settings[key] = texts.setdefault(fingerprint, f"{name} #{short}")
    for key, fingerprint in record["models"].items():  # So is a model that was trained again.
        if texts.setdefault(f"{key}={settings.get(key)}", fingerprint) != fingerprint:
            settings[key] = f"{settings.get(key)} #{fingerprint[:4]}"
    return attrs.evolve(run, sweep=sweep, cell=entry.settings if entry else {})


def run_of(path: Path, record: dict[str, Any]) -> Run:
    best = [row["validation"] or {} for row in record["history"] if row.get("best")]
    settings = dict(flatten(record["spec"]))
    if changing := changing_callbacks(record):
        settings["callback"] = shown(changing)
    return Run(path, record, settings, best[-1] if best else {}, None, {})


def changing_callbacks(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The tables of those that did more than watch, which makes them settings like any other.

    Of one that the run's spec lacks, only the type is known.
    """
    keys = {key for row in record["history"] for key in row if key.startswith(_CHANGED_BY)}
    tables = {table["type"]: table for table in record["spec"].get("callback", ())}
    names = sorted(key.removeprefix(_CHANGED_BY) for key in keys)
    return [tables.get(name, {"type": name}) for name in names]
