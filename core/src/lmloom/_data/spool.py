"""Lists that may be too long for the memory."""

import array
import contextlib
import itertools
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

from lmloom._errors import LmloomError
from lmloom._runtime.devices import cache_folder

T = TypeVar("T")

IN_MEMORY = 10_000  # items


def spooled(items: Iterable[T], block: int = 256) -> Sequence[T]:
    """A list or, of many, a sequence on disk that is read a `block` at a time."""
    rest = iter(items)
    first = list(itertools.islice(rest, IN_MEMORY + 1))
    return Spool(itertools.chain(first, rest), block) if len(first) > IN_MEMORY else first


class Spool(Sequence[T]):
    """Its file has no name, so nothing else can change it, and it goes with the process."""

    def __init__(self, items: Iterator[T], block: int) -> None:
        self._file, self._lock, self._block = nameless_file(), threading.Lock(), block
        self._offsets, self._length = array.array("q", [0]), 0
        self._latest: tuple[int, list[T]] = -1, []
        weakref.finalize(self, self._file.close)
        while some := list(itertools.islice(items, block)):
            try:
                self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(some)))
                self._file.flush()
            except OSError as error:
                raise no_room("the examples", error) from None
            self._length += len(some)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(map(self._read, range(len(self._offsets) - 1)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[each] for each in chosen]
        number, place = divmod(chosen, self._block)
        if (latest := self._latest)[0] != number:
            latest = self._latest = number, self._read(number)
        return latest[1][place]

    def _read(self, number: int) -> list[T]:
        with self._lock:
            self._file.seek(self._offsets[number])
            block: list[T] = pickle.load(self._file)
            return block


def no_room(what: str, error: OSError) -> LmloomError:
    return LmloomError(
        f"cannot keep {what} in {cache_folder()}: {error.strerror}. "
        "Set LMLOOM_CACHE to a folder that has room."
    )


def nameless_file() -> IO[bytes]:
    """The usual folder for them is often in memory."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    return tempfile.TemporaryFile()
