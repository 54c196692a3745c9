"""Shards of ids that are already made, as by nanoGPT. They are read where they lie."""

import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import attrs
import numpy as np

from lmloom._config.spec import Spec
from lmloom._data.cache import Job, Piece, key_of
from lmloom._data.choosing import cut_ids
from lmloom._data.memos import Memo, lasting_stamps, remembered
from lmloom._data.spans import Spans, cut_ends
from lmloom._data.splits import SPLITS, Split, fingerprint_of, fractions_of, halved, too_short
from lmloom._data.tokenising import described, tokenizer_key
from lmloom._data.tokens import Shard, Stretch, counted_targets
from lmloom._errors import LmloomError, counted
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.formats import refuse_known_format
from lmloom._interfaces.part import option
from lmloom._interfaces.preset import Statistics
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.tokenizer import Tokenizer, is_unfitted

_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # the first of a header's 256 numbers
_PIECE, _PASSAGE = 2**22, 2**12  # ids
_BYTES_A_TOKEN = 4  # about, with the vocabularies that such files are made with


@attrs.frozen(kw_only=True)
class TokenFiles(Data):
    """Ids in .npy arrays, in nanoGPT's bare .bin files, or in llm.c's, which have a header.

    Name the tokenizer that made them, as with `tokenizer.from = "hf:gpt2"`. Its EOS ends a
    document. `eval` takes such files too, and reads any others as plain text.
    """

    dtype: Literal["uint16", "uint32"] = option("uint16", "Of the ids in a file with no header.")

    def read(self, sources: Sequence[Source]) -> Iterator[Document]:
        return (source.blocks() for source in sources)

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if is_unfitted(spec.tokenizer):
            yield 'name the tokenizer that made these ids, as with tokenizer.from = "hf:gpt2"'
        if self.held_out_from == "shuffled":
            yield 'ids cannot be shuffled. Leave held_out_from out, or set it to "end" or "each"'


def holds_ids(source: Source) -> bool:
    return source.suffix in (".bin", ".npy")


@attrs.frozen
class IdFile:
    ids: Stretch
    digest: str


@attrs.frozen
class IdSplit(Split):
    """Some spans of the ids in some files."""

    name: str
    files: Files
    found: list[IdFile]
    spans: Spans
    is_named: bool
    """Whether its files are its own, and not those of `train`."""

    @property
    def size(self) -> int:
        return _BYTES_A_TOKEN * sum(stop - start for start, stop in self.spans)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(" ".join(file.digest for file in self.found).encode())
        return fingerprint_of(digest.hexdigest(), self.spans)

    def extents(self) -> Iterator[tuple[IdFile, tuple[int, int]]]:
        edges = itertools.pairwise(itertools.accumulate(_lengths(self.found), initial=0))
        return zip(self.found, edges, strict=True)

    def parts(self, most: int) -> Iterator[tuple[IdFile, int, int]]:
        """Each is in one file, and has its start and its stop there."""
        for file, (first, last) in self.extents():
            for start, stop in self.spans:
                for at in range(max(start, first), end := min(stop, last), most):
                    yield file, at - first, min(at + most, end) - first

    def passages(self, tokenizer: Tokenizer) -> Iterator[str]:
        for file, start, stop in self.parts(_PASSAGE):
            ids = file.ids[start:stop]
            documents = np.split(ids, np.flatnonzero(ids == tokenizer.eos))
            yield from filter(None, (tokenizer.decode(each.tolist()) for each in documents))

    def sample(self, among: int | None = None) -> Iterable[str]:
        return ()

    def refuse_if_empty(self) -> None:
        if not self.size:
            raise too_short(self.files, counted(sum(_lengths(self.found)), "token"), self.name)

    def job(self, tokenizer: Tokenizer) -> Job:
        """The cache gets all that is counted, and no ids."""
        self.refuse_if_empty()
        identity = tokenizer_key(tokenizer)
        pieces = [
            Piece(key_of(identity, *part), _BYTES_A_TOKEN * (part[2] - part[1]), part)
            for part in self.parts(_PIECE)
        ]
        return Job(
            key=key_of([piece.key for piece in pieces]),
            split=self.name,
            files=str(self.files),
            tokenizer=described(tokenizer),
            size=self.size,
            pieces=lambda: pieces,
            convert=_Counter(tokenizer),
        )


def id_statistics(data: TokenFiles) -> Statistics:
    """An estimate, for a preset."""
    stretches = [_stretch(source, data.dtype) for source in data.train.sources()]
    size = _BYTES_A_TOKEN * sum(map(len, stretches))
    return Statistics(bytes=size, characters=size, documents=len(stretches))


def id_split(data: TokenFiles, name: str) -> IdSplit:
    is_own = name != "train" and isinstance(getattr(data, name), Files)
    files = getattr(data, name if is_own else "train")
    found = [_found(source, data.dtype) for source in files.sources()]
    ends = [*itertools.accumulate(_lengths(found))]
    if is_own:
        return IdSplit(name, files, found, halved([(0, ends[-1])], data, name), is_named=True)
    fractions = fractions_of(data)
    if data.held_out_from == "auto" and any(fractions):
        cut = cut_ids(dict(zip((file.ids.file for file in found), ends, strict=True)), fractions)
    else:
        cut = cut_ends(ends if data.held_out_from == "each" else ends[-1:], *fractions)
    return IdSplit(name, files, found, halved(cut[SPLITS.index(name)], data, name), is_named=False)


def _lengths(found: Iterable[IdFile]) -> list[int]:
    return [len(file.ids) for file in found]


def _found(source: Source, dtype: str) -> IdFile:
    ids = _stretch(source, dtype)

    def read() -> Memo:
        digest = hashlib.sha256(ids.dtype.encode())
        for start in range(0, len(ids), _PIECE):
            digest.update(ids[start : start + _PIECE].data)
        return digest.hexdigest(), {}

    stamps = lasting_stamps([source])
    return IdFile(ids, remembered(stamps and (stamps, ids), read)[0])


def _stretch(source: Source, dtype: str) -> Stretch:
    """Where the ids are, by the file's own header if it has one."""
    if not holds_ids(source) or source.compression:
        raise LmloomError(f"{source.name} is not a file of ids, whose name ends in .bin or .npy")
    try:
        size = os.path.getsize(name := source.name)
        with open(name, "rb") as file:
            start = file.read(2**12)
        if start.startswith(b"\x93NUMPY") or source.suffix == ".npy":
            array = np.lib.format.open_memmap(name, "r")
            if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
                raise ValueError(f"it holds {array.dtype}, and not rows of whole numbers")
            ids = Stretch(name, array.dtype.str, array.offset, array.size)
        elif size >= 1024 and (header := np.frombuffer(start[:12], "<u4").tolist())[0] in _LLM_C:
            ids = Stretch(name, _LLM_C[header[0]], 1024, header[2])
        else:
            refuse_known_format(name, start, shortest=4)
            own = np.dtype(dtype).newbyteorder("<")
            ids = Stretch(name, own.str, 0, math.ceil(size / own.itemsize))
            if len(ids) > 64 and ids[:-1][:1024:2].any() and not ids[:-1][1:1024:2].any():
                raise ValueError("every other id is 0. See data.dtype.")
    except (OSError, ValueError, EOFError) as error:
        raise LmloomError(f"cannot read {source.name}: {error}") from None
    if not ids or ids.part(len(ids), 0).offset != size:
        raise LmloomError(f"{name} is damaged: {size:,} bytes are not {counted(len(ids), 'id')}")
    return ids


@attrs.frozen
class _Counter:
    """Finds the documents among some ids, and counts what they spell."""

    tokenizer: Tokenizer

    @functools.cached_property
    def _spellings(self) -> dict[str, np.ndarray]:
        size, eos, vocabulary = self.tokenizer.size, self.tokenizer.eos, self.tokenizer.vocabulary
        spelled = [b"" if symbol == eos else vocabulary[symbol] for symbol in range(size)]
        return {
            "bytes": np.array([*map(len, spelled)]),
            "words": np.array([len(each.split()) for each in spelled]),
            "starts": np.array([bool(each[:1].strip()) for each in spelled]),
            "ends": np.array([bool(each[-1:].strip()) for each in spelled]),
        }

    def __call__(self, part: tuple[IdFile, int, int]) -> Shard:
        (file, start, stop), size, table = part, self.tokenizer.size, self._spellings
        ids = file.ids[start:stop]
        for place in np.flatnonzero((ids < 0) | (ids > size - 1))[:1]:
            raise LmloomError(
                f"{file.ids.file}, token {start + place + 1:,}: the id {ids[place]} is not among "
                f"the tokenizer's {size:,}. Name the one that made the file, or see data.dtype."
            )
        frequencies = np.bincount(ids.astype(np.int64), minlength=size)
        ends = np.flatnonzero(ids == self.tokenizer.eos) + 1
        joins = np.count_nonzero(table["ends"][ids[:-1]] & table["starts"][ids[1:]])
        totals = {
            "tokens": len(ids),
            "documents": len(ends),
            "bytes": int(frequencies @ table["bytes"]),
            "words": int(frequencies @ table["words"] - joins) + len(ends),
        }
        columns = {"ends": ends.astype(np.int32)} | counted_targets(frequencies)
        return Shard(file.ids.part(start, stop), columns, totals)
