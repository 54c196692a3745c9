"""Texts from the command line, a file or standard input."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

from lmloom._errors import LmloomError
from lmloom._interfaces.files import Source

_AT_ONCE = 1024

T = TypeVar("T")


def in_groups(items: Iterator[T]) -> Iterator[list[T]]:
    """Enough for good batches, and few enough that any file fits in memory."""
    return iter(lambda: list(itertools.islice(items, _AT_ONCE)), [])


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
