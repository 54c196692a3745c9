"""The folder of a sweep or a trial, which one process writes to at a time."""

import contextlib
import hashlib
import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

import lmloom
from lmloom_analysis.settings import printable, shown


def refuse_if_foreign(folder: Path, kind: str) -> None:
    if not (folder / f"{kind}.json").is_file() and any(folder.glob("[!.]*")):
        raise lmloom.LmloomError(
            f"{folder} holds files and is not a {kind}. Choose another folder."
        )


@contextlib.contextmanager
def locked(folder: Path, kind: str) -> Iterator[None]:
    """Makes the folder, and keeps others out of it."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if (path := folder / ".lock").is_symlink():
            path.unlink()
        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise lmloom.LmloomError(
                f"another {kind} is running in {folder}. Wait for it, or choose another folder."
            ) from None
    with held:
        yield


def write_json(path: Path, table: Mapping[str, Any]) -> None:
    """In one move, so that a kill leaves the old file or the new."""
    with _writing(path.parent):
        (draft := path.with_name(f".{path.name}")).unlink(missing_ok=True)  # It could be a link.
        draft.write_text(json.dumps(table, indent=2, default=str) + "\n")
        draft.replace(path)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise lmloom.LmloomError(f"cannot write to {folder}: {error.strerror}") from None


def name_for(settings: Mapping[str, Any]) -> str:
    """Readable, and with a hash wherever it had to be simplified for any file system."""
    spelled = json.dumps(settings, default=str, sort_keys=True)
    exact = ",".join(f"{key}={shown(value)}" for key, value in json.loads(spelled).items())
    name = re.sub(r"[^a-z0-9_.,=+-]+", "-", exact.lower()).replace("-,", ",")[:100]
    if name != exact:
        name = f"{name.strip('-')}-{hashlib.sha256(spelled.encode()).hexdigest()[:8]}"
    return name and f"{name},"


def earlier_run(folder: Path, progress: bool) -> dict[str, Any] | None:
    """What `lmloom.read_run` finds where a run is to go. A damaged one is moved aside."""
    try:
        return lmloom.read_run(folder)
    except lmloom.LmloomError as error:
        if any(folder.glob("*.safetensors")):
            aside = folder.rename(folder.with_name(f"{folder.name},unreadable-{time.time_ns()}"))
            say(progress, f"{error}. It is moved to {aside}, and trained again.")
    return None


def refuse_if_link(folder: Path, kind: str) -> None:
    if folder.is_symlink():
        raise lmloom.LmloomError(f"{folder} is a link, and a {kind} writes to its own folder alone")


def say(progress: bool, line: str) -> None:
    if progress:
        sys.stderr.write(printable(line) + "\n")  # In one piece, as several threads may write.
