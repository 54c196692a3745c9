"""A tokenised split on disk: every document's ids and its EOS, one after another."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmloom._data.chunks import Chunk, utf8
from lmloom._errors import LmloomError
from lmloom._interfaces.tokenizer import Tokenizer

Ids = NDArray[np.integer]

_GROUP = 500_000  # characters handed to the tokenizer at once


class TokenFile:
    """Reads a folder that `write_tokens` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        header = json.loads((folder / "header.json").read_text())
        self.dtype = np.dtype(header["dtype"])
        self.totals: dict[str, int] = header["totals"]
        self.frequencies: list[int] = header["frequencies"]

    def __len__(self) -> int:
        return self.totals["tokens"]

    def ids(self) -> Ids:
        """A new mapping each time. A kept one would hold every page it has touched in memory."""
        return _mapped(self.folder / "ids.bin", self.dtype, len(self))

    def edges(self) -> Ids:
        """Document i is `ids[edges[i] : edges[i + 1]]`."""
        return _mapped(self.folder / "edges.bin", np.dtype("<i8"), self.totals["documents"] + 1)


def _mapped(path: Path, dtype: np.dtype[np.integer], length: int) -> Ids:
    return np.asarray(np.memmap(str(path), dtype, "r", shape=length))


def write_tokens(chunks: Iterable[Chunk], tokenizer: Tokenizer, folder: Path) -> None:
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    frequencies = np.zeros(tokenizer.size, np.int64)
    totals = {"tokens": 0, "documents": 0, "bytes": 0, "words": 0}
    with (folder / "ids.bin").open("wb") as ids_file, (folder / "edges.bin").open("wb") as edges:
        edges.write(np.zeros(1, "<i8").data)
        for group in _groups(_tally(chunks, totals)):
            ids, ends = _encode(group, tokenizer)
            ids_file.write(ids.astype(dtype).data)
            edges.write((ends + totals["tokens"]).astype("<i8").data)
            frequencies += np.bincount(ids, minlength=tokenizer.size)
            totals["tokens"] += len(ids)
    header = {"dtype": dtype.str, "totals": totals, "frequencies": frequencies.tolist()}
    (folder / "header.json").write_text(json.dumps(header))


def _encode(group: list[Chunk], tokenizer: Tokenizer) -> tuple[Ids, Ids]:
    """The ids of some chunks, and the position after each EOS among them."""
    encoded = list(tokenizer.tokenize_many([chunk.text for chunk in group]))
    ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int64)
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.size:
        raise LmloomError(f"{tokenizer} gave an id outside its {tokenizer.size} symbols")
    ends = np.cumsum([len(each) for each in encoded])[[chunk.last for chunk in group]]
    return np.insert(ids, ends, tokenizer.eos), ends + np.arange(1, len(ends) + 1)


def _tally(chunks: Iterable[Chunk], totals: dict[str, int]) -> Iterator[Chunk]:
    """Count the text as it passes. A word lies between spaces, and each EOS is one more."""
    inside_word = False
    for chunk in chunks:
        text, last = chunk
        totals["bytes"] += len(utf8(text))
        totals["words"] += len(text.split()) + last - (inside_word and not text[0].isspace())
        totals["documents"] += last
        inside_word = not last and not text[-1].isspace()
        yield chunk


def _groups(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    group: list[Chunk] = []
    size = 0
    for chunk in chunks:
        group.append(chunk)
        size += len(chunk.text) + 16  # Even the shortest chunk costs some memory.
        if size >= _GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group
