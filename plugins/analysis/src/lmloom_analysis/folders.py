"""The folder of a sweep or a trial, and the files that are kept in it."""

import hashlib
import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import attrs
import cattrs

import lmloom
from lmloom_analysis.settings import printable, shown

T = TypeVar("T")

SWEEP_FILE, SWEEP_FORMAT = "sweep.json", 1


class Damaged(lmloom.LmloomError):
    """The file of a sweep or a trial is missing, or cannot be read."""


@attrs.define(kw_only=True)
class Entry:
    """A run in sweep.json. `folder` is relative to the sweep's, and `settings` is what varies."""

    folder: str
    settings: dict[str, Any]
    seed: int
    experiment: str
    error: str | None = None
    plan: dict[str, Any] | None = None  # the steps that a budget came to, and for what


def read_sweep(folder: Path) -> list[Entry]:
    def parse(table: dict[str, Any]) -> list[Entry]:
        return cattrs.structure(table["runs"], list[Entry])

    return read_json(folder / SWEEP_FILE, SWEEP_FORMAT, parse, "Run the sweep again.")


def write_sweep(folder: Path, entries: Sequence[Entry]) -> None:
    write_json(folder / SWEEP_FILE, SWEEP_FORMAT, {"runs": [*map(attrs.asdict, entries)]})


def read_json(path: Path, newest: int, parse: Callable[[dict[str, Any]], T], advice: str) -> T:
    """Parse a file whose format is `newest` or older. `advice` is for when it is damaged."""
    try:
        table = json.loads(path.read_bytes())
        if table["format"] > newest:
            raise lmloom.LmloomError(f"{path.parent} has format {table['format']}. Upgrade lmloom.")
        return parse(table)
    except (OSError, ValueError, TypeError, KeyError, cattrs.BaseValidationError):
        raise Damaged(f"{path} is damaged. {advice}") from None


def write_json(path: Path, format: int, table: Mapping[str, Any]) -> None:
    with lmloom.atomic_file(path) as draft:
        draft.write_text(json.dumps({"format": format, **table}, indent=2, default=str) + "\n")


def write_file(path: Path, content: bytes) -> None:
    """Write a page or a picture where the user has asked for it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise lmloom.LmloomError(f"cannot write {path}: {error.strerror}") from None


def locked(folder: Path, kind: str) -> AbstractContextManager[None]:
    busy = f"another {kind} is running in {folder}. Wait for it, or choose another folder."
    return lmloom.locked_folder(folder, busy)


def refuse_if_foreign(folder: Path, kind: str) -> None:
    if not (folder / f"{kind}.json").is_file() and any(folder.glob("[!.]*")):
        raise lmloom.LmloomError(
            f"{folder} holds files and is not a {kind}. Choose another folder."
        )


def name_for(settings: Mapping[str, Any]) -> str:
    """Spell settings as the start of a folder's name, with a hash if they had to be simplified."""
    spelled = json.dumps(settings, default=str, sort_keys=True)
    exact = ",".join(f"{key}={shown(value)}" for key, value in json.loads(spelled).items())
    name = re.sub(r"[^a-z0-9_.,=+-]+", "-", exact.lower()).replace("-,", ",")[:100]
    if name != exact:
        name = f"{name.strip('-')}-{hashlib.sha256(spelled.encode()).hexdigest()[:8]}"
    return f"{name}," if name else ""


def earlier_run(folder: Path, progress: bool) -> dict[str, Any] | None:
    """Read the run that is already where one is to go. A damaged one is moved aside."""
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
