"""Hashes of small units of some data, by which its copies are found without reading it again.

Running text has two kinds of unit, without white space or letter case. Shingles, the runs of 64
bytes, find a passage however it is wrapped, and whole lines find rows that were reordered. A
shingle's own bytes give it a rank and only the low ranks are kept, so all texts keep the same ones.
Examples have three kinds: the whole example, its prompt, and each round of a conversation.
"""

import enum
import functools
import hashlib
import io
import itertools
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data.cache import nameless_file, no_room
from lmloom_data.documents import Spans, holds, utf8

SHINGLE = 64  # bytes, or about 14 words of English
SHORT = 20  # bytes. Shorter lines, such as speakers' names, recur by nature.
TOY = 48  # bytes. The examples of a toy task are shorter.
OFTEN = 3  # times

_BATCH, _TAIL = 2**17, 512  # bytes hashed at once, and those that the next batch sees again
_GRAM, _RANKS = 16, 2**16  # the bytes that decide a rank, and the number of ranks
_SLACK = 8  # bytes at each end of a shingle, which may match by chance
_BLOCK = 2**16  # units
_SPACES = bytes(range(33))  # with the control characters


class Kind(enum.IntEnum):
    SHINGLE, LINE, EXAMPLE, PROMPT, ROUND = range(5)


UNIT = np.dtype(
    [
        ("hash", "u8"),
        ("stop", "i8"),  # With `size`, the bytes that go if the unit is a copy.
        ("size", "u4"),
        ("length", "u1"),  # of what was hashed, up to 255 bytes
        ("kind", "u1"),
        ("refrain", "?"),  # a shingle that is mostly short lines which recur nearby
    ]
)
KEYS = np.dtype(
    [("whole", "u8"), ("length", "u1"), ("prompt", "u8"), ("prompt_length", "u1"), ("label", "u4")]
)

Table = NDArray[np.void]


def _table(**columns: Any) -> Table:
    units = np.zeros(len(columns["hash"]), UNIT)
    for name, column in columns.items():
        units[name] = column
    return units


def _rank_limit(size: int) -> int:
    """A text of `size` bytes keeps the shingles below this rank: one in 8, 32 or 128."""
    return _RANKS // (8 if size < 2**23 else 32 if size < 2**30 else 128)


def hash_limit(size: int) -> np.uint64:
    """The same limit on a shingle's hash, whose highest bits are its rank."""
    return np.uint64(_rank_limit(size) << 48)


class Units:
    """All the units of some data, in order. More than a few are kept in a temporary file."""

    def __init__(self) -> None:
        self._file: IO[bytes] = io.BytesIO()
        self._count = 0

    def add(self, units: Table) -> None:
        try:
            if isinstance(self._file, io.BytesIO) and self._count > _BLOCK:
                earlier, self._file = self._file.getvalue(), nameless_file()
                weakref.finalize(self, self._file.close)
                self._file.write(earlier)
            self._file.write(units.tobytes())
            self._file.flush()
        except OSError as error:
            raise no_room("the hashes of the data", error) from None
        self._count += len(units)

    def within(self, spans: Spans) -> Iterator[Table]:
        """Yield the units that end in some spans, a block at a time."""
        edges = np.ravel(spans)
        for first in range(0, self._count, _BLOCK):
            self._file.seek(first * UNIT.itemsize)
            units = np.frombuffer(self._file.read(_BLOCK * UNIT.itemsize), UNIT)
            yield units.compress(holds(edges, units["stop"]))


class TextHasher:
    """Turns running text into units, as it is read."""

    def __init__(self) -> None:
        self._units, self._text = Units(), bytearray()
        self._start = self._done = 0  # Where `_text` starts, and how much of it has its units.
        self._document_ends: list[int] = []

    def add(self, text: bytes, last: bool) -> None:
        """Take the next chunk. The end of a document ends a line."""
        self._text += text
        if last:
            self._document_ends.append(len(self._text))
        if len(self._text) >= _BATCH:
            self._flush()

    def finish(self) -> Units:
        self._flush()
        return self._units

    def _flush(self) -> None:
        """Hash up to the end of the last line, unless that would leave a great deal."""
        raw = np.frombuffer(bytes(self._text), np.uint8)
        breaks = np.flatnonzero(raw == ord("\n")) + 1
        edges = np.sort(np.append(breaks, [0, *self._document_ends]))
        stop = int(edges[-1]) if len(raw) - edges[-1] < _BATCH // 2 else len(raw)
        units = _units_of(raw[:stop], np.append(edges, stop), self._done, self._start)
        self._units.add(units)
        dropped = max(stop - _TAIL, 0)
        del self._text[:dropped]
        self._start, self._done = self._start + dropped, stop - dropped
        self._document_ends = [end - dropped for end in self._document_ends if end > dropped]


def _units_of(raw: NDArray[np.uint8], edges: NDArray[np.intp], done: int, start: int) -> Table:
    """The units that end after `done`, in a text whose lines lie between `edges`."""
    places = np.flatnonzero(raw > ord(" "))  # in `raw`, of each byte of `text`
    text = raw.tobytes().translate(None, _SPACES)
    if len(text) < SHORT:
        return np.empty(0, UNIT)
    text = _lower_case(text)
    ranks, breaks = _ranks(text), np.searchsorted(places, edges)
    pieces = map(text.__getitem__, map(slice, breaks[:-1].tolist(), breaks[1:].tolist()))
    checksums, lengths = np.fromiter(map(zlib.crc32, pieces), np.uint64), np.diff(breaks)

    kept = np.flatnonzero((lengths >= SHORT) & (edges[1:] > done))
    first_rank, last_rank = ranks[breaks[kept]], ranks[breaks[kept + 1] - _GRAM]
    lines = _table(
        hash=checksums[kept] << np.uint64(32) | first_rank.astype(np.uint64) << 16 | last_rank,
        stop=start + edges[kept + 1],
        size=np.diff(edges)[kept],
        length=np.minimum(lengths[kept], 255),
        kind=Kind.LINE,
    )

    begins, hashes = _shingles(text, ranks, _rank_limit(start + len(raw)))
    is_new = places[begins + SHINGLE - 1] >= done
    begins, hashes = begins[is_new], hashes[is_new]
    # A copy goes on beyond its sampled shingles, so each stands for more of its lines.
    first, last = places[begins + _SLACK], places[begins + SHINGLE - 1 - _SLACK]
    low = np.maximum(edges[np.searchsorted(edges, first, "right") - 1], first - SHINGLE)
    high = np.minimum(edges[np.searchsorted(edges, last, "right")], last + SHINGLE)
    _, which, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    in_refrains = np.cumsum([0, *lengths * ((counts[which] >= OFTEN) & (lengths < SHINGLE))])
    before, after = (np.interp(at, breaks, in_refrains) for at in (begins, begins + SHINGLE))
    shingles = _table(
        hash=hashes,
        stop=start + high,
        size=high - low,
        length=SHINGLE,
        kind=Kind.SHINGLE,
        refrain=after - before > SHINGLE / 2,
    )
    return np.concatenate([lines, shingles])


def _lower_case(text: bytes) -> bytes:
    """Every byte keeps its place, so only letters of one or two bytes change."""
    text = text.lower()
    if text.isascii():
        return text
    raw = np.frombuffer(text, np.uint8).copy()
    leads = np.flatnonzero((raw[:-1] >> 5 == 0b110) & (raw[1:] >> 6 == 0b10))
    codes = _lower_codes()[(raw[leads] & 31).astype(np.intp) << 6 | raw[leads + 1] & 63]
    raw[leads], raw[leads + 1] = 0xC0 | codes >> 6, 0x80 | codes & 63
    return raw.tobytes()


@functools.cache
def _lower_codes() -> NDArray[np.intp]:
    """For each code point of two bytes, that of its lower case if that has two bytes as well."""
    lower = (chr(code).casefold() for code in range(0x800))
    return np.array([ord(s) if len(s) == 1 < len(utf8(s)) < 3 else n for n, s in enumerate(lower)])


def _ranks(text: bytes) -> NDArray[np.uint16]:
    """A cheap hash of the 16 bytes at each offset, made from those of 1, 2, 4 and 8."""
    ranks = np.frombuffer(text, np.uint8).astype(np.uint16)
    for reach, factor in ((1, 40503), (2, 30893), (4, 52429), (8, 19037)):
        ranks = ranks[:-reach] * np.uint16(factor) + ranks[reach:]
    return ranks * np.uint16(45677)


def _shingles(
    text: bytes, ranks: NDArray[np.uint16], limit: int
) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """Where the shingles with a rank below `limit` begin, and their hashes."""
    count = max(len(text) - SHINGLE + 1, 0)
    begins = np.flatnonzero(ranks[:count] < limit)
    words = np.ndarray((count, SHINGLE // 8), "<u8", text, strides=(1, 8))[begins]
    hashes = np.zeros(len(begins), np.uint64)
    for word in words.T:
        hashes = (hashes ^ hashes >> np.uint64(32) ^ word) * np.uint64(0x9E3779B97F4A7C15)
    hashes = ranks[begins].astype(np.uint64) << np.uint64(48) | hashes >> np.uint64(16)
    # A row of dashes is the same shingle at every offset, and says nothing.
    same = hashes[1:] == hashes[:-1]
    varied = ~(np.append(same, False) | np.append(False, same))[: len(begins)]
    return begins[varied], hashes[varied]


def text_key(texts: Iterable[str], outputs: str) -> tuple[int, int]:
    """The hash and the length of some texts, in any spacing or case. Tagged words are one text."""
    joint = " " if outputs == "tags" else "\t"
    text = utf8(joint.join(" ".join(text.split()) for text in texts).casefold())
    digest = hashlib.blake2b(text.replace(b" ", b""), digest_size=8).digest()
    return int.from_bytes(digest), min(len(text), 255)


def keys_of(example: lmloom.Example, outputs: str) -> tuple[int, int, int, int, int]:
    """A row of `KEYS`. A text is a copy whatever its label, so a label is no part of the whole.

    The first of two labelled texts counts as a prompt of no length: it keeps its examples in one
    split, and does not make them copies of each other.
    """
    if outputs == "tokens":
        whole = text_key(example.texts + example.targets, outputs)
        if isinstance(example, lmloom.Conversation):
            return *whole, *_opening_key(example), 0
        return *whole, *text_key(example.texts, outputs), 0
    whole = text_key(example.texts, outputs)
    is_pair = outputs != "tags" and len(example.texts) > 1
    prompt = text_key(example.texts[:1], outputs)[0] if is_pair else whole[0]
    label = zlib.crc32(utf8("\t".join(example.targets))) if outputs == "labels" else 0
    return *whole, prompt, 0, label


def _opening_key(conversation: lmloom.Conversation) -> tuple[int, int]:
    """The key of its messages until the user has said more than a greeting. Sequels share it."""
    opening, asked = [], 0
    for message in conversation.prompt:
        opening.append(message["content"])
        asked += len(utf8(message["content"])) if message["role"] == "user" else 0
        if asked >= SHORT:
            break
    return text_key(opening, "tokens")[0], min(asked, 255)


def round_keys(example: lmloom.Example) -> set[tuple[int, int]]:
    """The key of each question in a conversation with its answer, unless they are greetings."""
    if not isinstance(example, lmloom.Conversation):
        return set()
    keys = set()
    for ending in example.answers or [()]:
        for question, answer in itertools.pairwise((*example.messages, *ending)):
            if (question["role"], answer["role"]) == ("user", "assistant"):
                key, length = text_key([question["content"], answer["content"]], "tokens")
                if length >= SHINGLE or len(utf8(question["content"])) >= SHORT:
                    keys.add((key, length))
    return keys


def example_units(keys: Table, ends: NDArray[np.int64], rounds: Table) -> Units:
    units, sizes = Units(), np.diff(ends, prepend=0)
    units.add(rounds)
    for first in range(0, len(keys), _BLOCK):
        rows = slice(first, first + _BLOCK)
        some, place = keys[rows], {"stop": ends[rows], "size": sizes[rows]}
        units.add(_table(hash=some["whole"], length=some["length"], kind=Kind.EXAMPLE, **place))
        prompts = _table(
            hash=some["prompt"], length=some["prompt_length"], kind=Kind.PROMPT, **place
        )
        units.add(prompts[(prompts["length"] >= SHORT) & (some["prompt"] != some["whole"])])
    return units


def is_common(counts: NDArray[Any], rows: int) -> NDArray[np.bool_]:
    """A prompt that so many rows have is an instruction, and does not tell them apart."""
    return (counts > 64) | (counts > max(0.15 * rows, 2))


def is_closed(keys: Table) -> bool:
    """Whether a task has so few examples, all short, that any sample of it is bound to recur."""
    _, which, counts = np.unique(keys["whole"], return_inverse=True, return_counts=True)
    recur = (counts[which] >= OFTEN) & (keys["length"] < TOY)
    return len(counts) <= 256 and bool(recur.mean() > 0.5)


def is_natural(units: Table, held_out: NDArray[Any], trained: NDArray[Any], rows: int) -> Any:
    """Which units recur by nature, given how often each is held out and is among `rows` trained."""
    kind, length, often = units["kind"], units["length"], trained >= OFTEN
    return (
        units["refrain"]
        | (kind == Kind.LINE) & (length < SHINGLE) & often & (held_out > 1)
        | (kind == Kind.EXAMPLE) & (length < SHORT) & often
        | (kind == Kind.PROMPT) & is_common(trained, rows)
        | (kind == Kind.ROUND) & often
    )
