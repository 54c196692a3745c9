"""Files whose names say which split they are, such as train.csv, valid.csv and test.csv."""

import os
import re
from pathlib import Path

from lmloom._interfaces.source import Files

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def named_splits(files: Files) -> dict[str, list[str]]:
    """The validation and test files or subfolders of a folder or a glob.

    Most of its files must be named for a split, and not all for the same one. So a corpus may have
    a test.txt among many others.
    """
    if not files.patterns or any(map(os.path.isfile, files.patterns)):
        return {}
    if len(files.patterns) > 1 and all(map(os.path.isdir, files.patterns)):
        return {}  # Each was asked for by name.
    paths = [source.name for source in files.sources()]
    root = Path(os.path.commonpath(paths))
    named = [found for path in paths if (found := _split_of(root, Path(path)))]
    splits: dict[str, list[str]] = {}
    for name, path in dict.fromkeys(named):
        splits.setdefault(name, []).append(path)
    if len(splits) < 2 or 2 * len(named) <= len(paths):
        return {}
    return {name: splits[name] for name in ("validation", "test") if name in splits}


def _split_of(root: Path, path: Path) -> tuple[str, str] | None:
    """The split that a file is named for, and the file or the folder that has that name."""
    for part in path.relative_to(root).parts:
        root /= part
        names = {_WORDS[word] for word in re.findall(r"[a-z]+", part.lower()) if word in _WORDS}
        if len(names) == 1:
            return names.pop(), str(root)
    return None
