"""The runs under a folder, and where each one stands."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

import lmloom
from lmloom_analysis.notebook import RunList
from lmloom_analysis.runs import run_of

_FIELDS = (
    "folder", "state", "step", "steps", "tokens", "seconds", "metric", "value", "updated", "error",
)  # fmt: skip


def list_runs(folder: str | os.PathLike[str] = ".") -> list[dict[str, Any]]:
    """At any depth. The `state` of each is "finished", "running", "stopped" or "damaged"."""
    if not (folder := Path(folder).expanduser()).is_dir():
        raise lmloom.LmloomError(f"there is no folder {folder}")
    return RunList(dict.fromkeys(_FIELDS) | _read(run) for run in _runs(folder))


def _runs(folder: Path) -> Iterator[Path]:
    """Hidden folders are passed over, and so are the checkpoints inside a run."""
    for parent, inner, files in os.walk(folder):
        is_run = {"manifest.json", "spec.toml"} <= set(files)
        skipped = {"checkpoints"} if is_run else set()
        inner[:] = sorted(name for name in {*inner} - skipped if not name.startswith("."))
        yield from [Path(parent)] * is_run


def _read(path: Path) -> dict[str, Any]:
    try:
        run = run_of(path, record := lmloom.read_run(path))
        changed = max(file.stat().st_mtime for file in path.glob("m*.json*"))
    except (lmloom.LmloomError, OSError) as error:
        return {"folder": str(path), "state": "damaged", "error": str(error)}
    last = record["history"][-1] if record["history"] else {"step": 0, "tokens": 0, "seconds": 0}
    return {
        "folder": str(path),
        "state": "finished" if record["finished"] else "running" if _is_held(path) else "stopped",
        **{key: last[key] for key in ("step", "tokens", "seconds")},
        "steps": run.settings.get("train.steps"),
        "metric": record["metric"],
        "value": run.figures.get(record["metric"]),
        "updated": datetime.fromtimestamp(changed).astimezone().isoformat(timespec="seconds"),
    }


def _is_held(run: Path) -> bool:
    """Whoever trains a run holds its lock."""
    try:
        if (lock := run / ".lock").is_file() and not lock.is_symlink():
            with filelock.FileLock(lock, blocking=False):
                pass
    except OSError as error:
        return isinstance(error, filelock.Timeout)
    return False
