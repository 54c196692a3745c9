"""A sweep's own file, which lists its runs."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import cattrs
import filelock

import lmloom

LEDGER, FORMAT = "sweep.json", 1


class Damaged(lmloom.LmloomError):
    pass


@attrs.define(kw_only=True)
class Entry:
    """`folder` is relative to the sweep's. `settings` has the values of the keys that vary."""

    folder: str
    settings: dict[str, Any]
    seed: int
    experiment: str
    error: str | None = None
    plan: dict[str, Any] | None = None  # the steps that a budget came to, and for what


@contextlib.contextmanager
def locked(sweep: Path) -> Iterator[None]:
    """Makes the folder, and keeps other sweeps out of it."""
    with _writing(sweep):
        sweep.mkdir(parents=True, exist_ok=True)
        if (path := sweep / ".lock").is_symlink():
            path.unlink()
        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise lmloom.LmloomError(
                f"another sweep is running in {sweep}. Wait for it, or choose another folder."
            ) from None
    with held:
        yield


def write_ledger(sweep: Path, entries: Sequence[Entry]) -> None:
    table = {"format": FORMAT, "runs": [attrs.asdict(entry) for entry in entries]}
    with _writing(sweep):
        (draft := sweep / f".{LEDGER}").unlink(missing_ok=True)  # It could be a link.
        draft.write_text(json.dumps(table, indent=2, default=str) + "\n")
        draft.replace(sweep / LEDGER)


@contextlib.contextmanager
def _writing(sweep: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise lmloom.LmloomError(f"cannot write to {sweep}: {error.strerror}") from None


def read_ledger(sweep: Path) -> list[Entry]:
    try:
        table = json.loads((sweep / LEDGER).read_bytes())
        if table["format"] > FORMAT:
            raise lmloom.LmloomError(f"{sweep} has format {table['format']}. Upgrade lmloom.")
        return cattrs.structure(table["runs"], list[Entry])
    except (OSError, ValueError, TypeError, KeyError, cattrs.BaseValidationError):
        raise Damaged(f"{sweep / LEDGER} is damaged. Run the sweep again.") from None
