"""Replaces several files of a folder at one stroke, so that a kill leaves all old or all new.

    DRAFT/old/NAME    a hard link to the present file
    DRAFT/new/NAME    its successor
    DRAFT/now         a link to "old", and then to "new"
    NAME              for the time being, a link to DRAFT/now/NAME

Turning `now` is the stroke. Whichever files it leads to are then moved into place, by this export
or, after a kill, by the next.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import lmloom

_DRAFT = ".lmloom-export"


@contextlib.contextmanager
def replacing(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yield a folder in which to write the files. They take their places if the block succeeds."""
    busy = f"another export is writing to {folder}. Wait for it to end."
    with lmloom.locked_folder(folder, busy):
        try:
            _settle(folder, names)
            new = folder / _DRAFT / "new"
            new.mkdir(parents=True)
            yield new
            _switch(folder, names)
        finally:
            _settle(folder, names)
            with contextlib.suppress(OSError):
                (folder / ".lock").unlink()  # It would be published with the rest.


def is_pending(path: Path) -> bool:
    """Whether it is a link that stands in for a file during a replacement."""
    return path.is_symlink() and path.readlink() == Path(_DRAFT, "now", path.name)


def _switch(folder: Path, names: Collection[str]) -> None:
    draft = folder / _DRAFT
    (draft / "old").mkdir()
    try:
        (draft / "now").symlink_to("old", target_is_directory=True)
        for path in (folder / name for name in names):
            if path.is_symlink():
                (draft / "old" / path.name).symlink_to(os.path.realpath(path))
            elif path.exists():
                (draft / "old" / path.name).hardlink_to(path)
        atomic = sys.platform != "win32"  # It cannot replace a link to a folder.
    except OSError:
        atomic = False
    if not atomic:
        for name in names:
            (draft / "new" / name).replace(folder / name)
        return
    for name in names:
        _point(folder / name, Path(_DRAFT, "now", name), draft)
    _point(draft / "now", Path("new"), draft)


def _point(link: Path, target: Path, draft: Path) -> None:
    (draft / "link").symlink_to(target)
    (draft / "link").replace(link)


def _settle(folder: Path, names: Collection[str]) -> None:
    draft = folder.resolve() / _DRAFT
    now = Path(os.path.realpath(draft / "now"))
    for path in filter(is_pending, (folder / name for name in names)):
        if now.parent == draft and os.path.lexists(now / path.name):
            (now / path.name).replace(path)
        else:
            path.unlink()
    if draft.is_symlink():
        draft.unlink()
    elif draft.exists():
        shutil.rmtree(draft)
