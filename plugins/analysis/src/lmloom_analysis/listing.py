"""The runs under a folder, and where each one stands."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import filelock

import lmloom
from lmloom_analysis.runs import run_of
from lmloom_analysis.settings import printable
from lmloom_analysis.tables import Data, Table, render

_FIELDS = (
    "folder", "state", "step", "steps", "tokens", "seconds", "metric", "value", "updated", "error",
)  # fmt: skip


class RunList(list[dict[str, Any]]):
    """An ordinary list, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return render("notebook.html", tables=[table(self)])


def list_runs(folder: str | os.PathLike[str] = ".") -> list[dict[str, Any]]:
    """List the runs under a folder, at any depth.

    The `state` of each is "finished", "running", "stopped" or "damaged".
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise lmloom.LmloomError(f"there is no folder {folder}")
    return RunList(dict.fromkeys(_FIELDS) | _read(run) for run in _runs(folder))


def table(runs: Sequence[Data]) -> Table:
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


def _runs(folder: Path) -> Iterator[Path]:
    """Find run folders, passing over hidden ones and the checkpoints inside a run."""
    for parent, inner, files in os.walk(folder):
        is_run = {"manifest.json", "spec.toml"} <= set(files)
        skipped = {"checkpoints"} if is_run else set()
        inner[:] = sorted(name for name in {*inner} - skipped if not name.startswith("."))
        if is_run:
            yield Path(parent)


def _read(path: Path) -> dict[str, Any]:
    try:
        record = lmloom.read_run(path)
        run = run_of(path, record)
        changed = max(file.stat().st_mtime for file in path.glob("m*.json*"))
    except (lmloom.LmloomError, OSError) as error:
        return {"folder": str(path), "state": "damaged", "error": str(error)}
    last = record["history"][-1] if record["history"] else {"step": 0, "tokens": 0, "seconds": 0}
    state = "finished"
    if not record["finished"]:
        state = "running" if _is_locked(path) else "stopped"
    return {
        "folder": str(path),
        "state": state,
        **{key: last[key] for key in ("step", "tokens", "seconds")},
        "steps": run.settings.get("train.steps"),
        "metric": record["metric"],
        "value": run.figures.get(record["metric"]),
        "updated": datetime.fromtimestamp(changed).astimezone().isoformat(timespec="seconds"),
    }


def _is_locked(run: Path) -> bool:
    """Whoever trains a run holds its lock."""
    lock = run / ".lock"
    try:
        if lock.is_file() and not lock.is_symlink():
            with filelock.FileLock(lock, blocking=False):
                pass
    except OSError as error:
        return isinstance(error, filelock.Timeout)
    return False
