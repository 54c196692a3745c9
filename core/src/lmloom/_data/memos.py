"""What it took a pass over some large files to find, remembered for as long as they stay so."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import filelock

from lmloom._data.cache import key_of
from lmloom._data.stored import DAMAGE, read_arrays, write_arrays
from lmloom._interfaces.source import Source
from lmloom._runtime.devices import cache_folder

Memo = tuple[Any, dict[str, Any]]
"""What JSON can hold, and arrays by name."""

SMALL = 2**20  # bytes of files, which are as soon read again
_COARSEST_CLOCK = 2  # seconds, of a file system


def stamp_of(source: Source) -> tuple[object, ...]:
    """It changes whenever the file does."""
    stat = os.stat(source.name)
    return source.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def size_on_disk(sources: Iterable[Source]) -> int:
    with contextlib.suppress(OSError):
        return sum(
            os.path.getsize(each.name) for each in sources if each.text is each.table is None
        )
    return 0


def lasting_stamps(sources: list[Source]) -> list[tuple[object, ...]] | None:
    """None for small files, for text in memory, and if a second edit might look like the first."""
    with contextlib.suppress(OSError):
        if size_on_disk(sources) > SMALL and all(s.text is s.table is None for s in sources):
            changed = max(max(s.st_mtime, s.st_ctime) for s in (os.stat(s.name) for s in sources))
            if time.time() - changed > _COARSEST_CLOCK:
                return [*map(stamp_of, sources)]
    return None


def remembered(question: object, answer: Callable[[], Memo]) -> Memo:
    """With no `question` nothing is kept. Of several processes, one works and the others wait.

    Any warnings are given again each time.
    """
    if not question:
        return answer()
    path = (cache_folder() / "scans" / key_of(question)).with_suffix(".npz")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            os.utime(path)
        try:
            (facts, said), arrays = read_arrays(path)
        except DAMAGE:
            with warnings.catch_warnings(record=True, action="default") as caught:
                facts, arrays = answer()
            said = [str(each.message) for each in caught if each.category is UserWarning]
            with contextlib.suppress(OSError):
                write_arrays(path, [facts, said], arrays)
    for message in said:
        warnings.warn(message, stacklevel=1)
    return facts, arrays
