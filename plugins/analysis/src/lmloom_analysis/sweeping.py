"""Trains every combination of some values, in one process."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis.ledger import LEDGER, Damaged, Entry, locked, read_ledger, write_ledger
from lmloom_analysis.pinning import Plans
from lmloom_analysis.settings import label, printable, shown

MAX_RUNS = 1000

SpecSource = str | os.PathLike[str] | Mapping[str, Any]


@attrs.frozen
class Job:
    entry: Entry
    overrides: Mapping[str, Any]
    variant: Mapping[str, Any]


def sweep(
    spec: SpecSource,
    out: str | os.PathLike[str],
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    max_runs: int = MAX_RUNS,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Train each combination of the values in `vary`, with `seeds` seeds from the spec's own up.

    Each run's `state` comes back as "trained", "kept" or "failed", the last with an `error`.
    """
    out, vary = Path(out).expanduser(), vary or {}
    _refuse_if_unfit(out, vary, seeds, max_runs)
    # One seed of every arm comes before the next, so that a sweep cut short can be compared.
    cells = list(_checked_cells(Plans(spec, overrides or {}, out), vary))
    planned = (_with_seed(cell, offset) for offset in range(seeds) for cell in cells)
    jobs = list({job.entry.folder: job for job in planned}.values())
    with locked(out):
        _refuse_if_unreadable(out)
        return _run_all(spec, jobs, out, progress)


def _run_all(spec: SpecSource, jobs: list[Job], out: Path, progress: bool) -> list[dict[str, Any]]:
    entries, results = [job.entry for job in jobs], []
    write_ledger(out, entries)
    for number, job in enumerate(jobs, 1):
        entry, folder = job.entry, out / job.entry.folder
        _say(progress, f"[{number}/{len(jobs)}] {label(entry.settings | {'seed': entry.seed})}")
        try:
            state = _run(spec, job, folder, progress)
        except Exception as error:  # A new part may fail in any way, and the others go on.
            kind = "" if isinstance(error, lmloom.LmloomError) else f"{type(error).__name__}: "
            state, entry.error = "failed", f"{kind}{error}"
            _say(progress, f"Failed: {entry.error}")
            write_ledger(out, entries)
        results.append(attrs.asdict(entry) | {"folder": str(folder), "state": state})
    return results


def _refuse_if_unfit(out: Path, vary: Mapping[str, Sequence[Any]], seeds: int, most: int) -> None:
    for key, values in vary.items():
        if isinstance(values, str) or not values:
            raise lmloom.LmloomError(f"{key} needs a list of values to vary over")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise lmloom.LmloomError("a sweep runs in one process, and not under torchrun")
    if seeds < 1:
        raise lmloom.LmloomError(f"a sweep needs at least 1 seed, got {seeds}")
    if (runs := seeds * math.prod(map(len, vary.values()))) > most:
        raise lmloom.LmloomError(f"that is {runs:,} runs. If you mean it, add --max-runs {runs}.")
    if not (out / LEDGER).is_file() and any(out.glob("[!.]*")):
        raise lmloom.LmloomError(f"{out} holds files and is not a sweep. Choose another folder.")


def _refuse_if_unreadable(out: Path) -> None:
    with contextlib.suppress(Damaged):  # A newer format is refused, and anything else replaced.
        read_ledger(out)


def _checked_cells(plans: Plans, vary: Mapping[str, Sequence[Any]]) -> Iterator[Job]:
    problems: dict[str, str] = {}  # Each is told once, with the first cell that has it.
    for values in itertools.product(*vary.values()):
        cell = dict(zip(vary, values, strict=True))
        settings = {key: lmloom.as_table(value) for key, value in cell.items() if key != "seed"}
        try:
            found, overrides, plan = plans.check(cell)
        except lmloom.LmloomError as error:
            for problem in getattr(error, "problems", [str(error)]):
                problems.setdefault(problem, f"with {label(settings)}: " * bool(settings))
            continue
        name, seed = _folder_name(settings), found["spec"]["seed"]
        entry = Entry(folder=name, settings=settings, seed=seed, experiment=found["experiment"])
        yield Job(attrs.evolve(entry, plan=plan), overrides, cell)
    if problems:
        raise lmloom.SpecError("the sweep", [cell + text for text, cell in problems.items()])


def _with_seed(cell: Job, offset: int) -> Job:
    seed = cell.entry.seed + offset
    entry = attrs.evolve(cell.entry, folder=f"{cell.entry.folder}seed={seed}", seed=seed)
    return attrs.evolve(cell, entry=entry, variant={**cell.variant, "seed": seed})


def _folder_name(settings: Mapping[str, Any]) -> str:
    """Readable, and with a hash wherever it had to be simplified for any file system."""
    spelled = json.dumps(settings, default=str, sort_keys=True)
    exact = ",".join(f"{key}={shown(value)}" for key, value in json.loads(spelled).items())
    name = re.sub(r"[^a-z0-9_.,=+-]+", "-", exact.lower()).replace("-,", ",")[:100]
    if name != exact:
        name = f"{name.strip('-')}-{hashlib.sha256(spelled.encode()).hexdigest()[:8]}"
    return name and f"{name},"


def _run(spec: SpecSource, job: Job, folder: Path, progress: bool) -> str:
    same = finished = False
    try:
        run = lmloom.read_run(folder)
    except lmloom.LmloomError as error:
        if any(folder.glob("*.safetensors")):
            aside = folder.rename(folder.with_name(f"{folder.name},unreadable-{time.time_ns()}"))
            _say(progress, f"{error}. It is moved to {aside}, and trained again.")
    else:
        same, finished = run["experiment"] == job.entry.experiment, run["finished"]
        if not same:
            _say(progress, "Its spec, data or plugins have changed, so it is trained again.")
    if same and finished:
        return "kept"
    if folder.is_symlink():
        raise lmloom.LmloomError(f"{folder} is a link, and a sweep writes to its own folder alone")
    options = {"resume": same, "overwrite": not same, "progress": progress}
    lmloom.train(spec, folder, overrides=job.overrides, variant=job.variant, **options)
    return "trained"


def _say(progress: bool, line: str) -> None:
    if progress:
        print(printable(line), file=sys.stderr)
