"""Texts from the command line, a file or standard input."""

import atexit
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from lmloom._errors import LmloomError
from lmloom._files.sources import Source

_AT_ONCE = 1024

T = TypeVar("T")


def in_groups(items: Iterator[T]) -> Iterator[list[T]]:
    """Enough for good batches, and few enough that any file fits in memory."""
    return iter(lambda: list(itertools.islice(items, _AT_ONCE)), [])


def as_file(name: Path) -> Path:
    """For what is read more than once: "-" or a pipe becomes a file that lasts until exit."""
    if name != Path("-") and not name.is_fifo():
        return name
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    with (
        (copy := Path(folder, "standard input")).open("wb") as file,
        sys.stdin.buffer if name == Path("-") else name.open("rb") as pipe,
    ):
        shutil.copyfileobj(pipe, file)
    return copy


def read_texts(arguments: list[str], file: str | None) -> Iterator[str]:
    if bool(arguments) == (file is not None):
        raise LmloomError("give either TEXT or --input FILE")
    return iter(arguments) if file is None else _lines(file)


def _lines(file: str) -> Iterator[str]:
    try:
        with (
            open(0, encoding="utf-8-sig", closefd=False) if file == "-" else Source(file).open()
        ) as lines:
            for line in lines:
                yield line.removesuffix("\n")
    except OSError as error:
        raise LmloomError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise LmloomError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
