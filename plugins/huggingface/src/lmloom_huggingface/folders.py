"""Writes an export's folder at one stroke, so that a kill leaves all old files or all new ones.

Other libraries read that folder, so each file has to be under its own name at every moment.

    DRAFT/old/NAME    a hard link to the present file
    DRAFT/new/NAME    its successor
    DRAFT/now         a link to "old", and then to "new"
    NAME              for the time being, a link to DRAFT/now/NAME

Turning `now` is the stroke. Whichever files it leads to are then moved into place, by this export
or, after a kill, by the next.
"""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

import lmloom

_DRAFT = ".lmloom-export"


def write_folder(
    folder: Path,
    weights_file: str,
    tensors: dict[str, Tensor],
    texts: Mapping[str, str],
    refuse_if_taken: Callable[[], None],
) -> None:
    """Write a safetensors file and some text files, by their names."""
    try:
        refuse_if_taken()
        with replacing(folder, (weights_file, *texts)) as draft:
            refuse_if_taken()  # Another export may have finished meanwhile.
            safetensors.torch.save_file(tensors, draft / weights_file, {"format": "pt"})
            for name, text in texts.items():
                (draft / name).write_text(text, "utf-8")
            shutil.copymode(draft / name, draft / weights_file)  # safetensors ignores the umask.
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise lmloom.LmloomError(f"cannot write to {folder}: {reason}") from None


def as_json(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"


def holds_files(folder: Path) -> bool:
    """Whether a folder has files besides hidden ones and the dead links that a kill has left."""
    visible = (path for path in folder.glob("*") if not path.name.startswith("."))
    return any(path.exists() or not _is_pending(path) for path in visible)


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


def _is_pending(path: Path) -> bool:
    """Whether a path is a link that stands in for a file during a replacement."""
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
    for path in filter(_is_pending, (folder / name for name in names)):
        if now.parent == draft and os.path.lexists(now / path.name):
            (now / path.name).replace(path)
        else:
            path.unlink()
    if draft.is_symlink():
        draft.unlink()
    elif draft.exists():
        shutil.rmtree(draft)
