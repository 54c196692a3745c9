"""A run's earlier checkpoints. Each is a folder that opens as the run would have at that step."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from lmloom._api.atomic import remove

_FOLDER, _DRAFT, _DISCARDED = "checkpoints", ".draft", ".discarded"
_NAME = re.compile(r"step-(\d+)")


def keep(run: Path, step: int, *, weights: Iterable[str], others: Iterable[str]) -> None:
    """The weights are linked where that can be done, as a run only ever replaces them."""
    if (parent := run / _FOLDER).is_symlink():
        raise OSError(f"{parent} is a link")
    remove(draft := parent / _DRAFT)
    draft.mkdir(parents=True)
    for name in others:
        shutil.copyfile(run / name, draft / name)
    for name in weights:
        try:
            os.link(run / name, draft / name)
        except OSError:
            shutil.copyfile(run / name, draft / name)
    _discard(target := parent / f"step-{step}")
    draft.rename(target)


def prune(run: Path, most: int) -> None:
    """Leave the last so many."""
    parent = run / _FOLDER
    found = [] if parent.is_symlink() else (_NAME.fullmatch(p.name) for p in parent.glob("step-*"))
    for name in sorted(filter(None, found), key=lambda name: -int(name[1]))[most:]:
        _discard(parent / name[0])


def clear_drafts(run: Path) -> None:
    """What a kill has left of a checkpoint that was coming or going."""
    if (parent := run / _FOLDER).is_dir() and not parent.is_symlink():
        remove(parent / _DRAFT)
        remove(parent / _DISCARDED)


def _discard(folder: Path) -> None:
    """In one move, so that a kill leaves no half of one under its name."""
    if os.path.lexists(folder):
        remove(gone := folder.with_name(_DISCARDED))
        remove(folder.rename(gone))
