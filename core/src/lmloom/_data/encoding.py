"""From a piece of text to a shard of ids. Workers import it, so it does without torch."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from lmloom._data.chunks import utf8
from lmloom._data.tokens import Ids, Shard, counted_targets
from lmloom._errors import LmloomError
from lmloom._interfaces.tokenizer import Tokenizer

Text = tuple[list[str], list[bool], bool]
"""Chunks, whether each ends a document, and whether the text before them ends inside a word."""

OVERHEAD = 64  # bytes of memory that even the shortest chunk costs
_GROUP = 500_000  # characters handed to the tokenizer at once


def encoded(tokenizer: Tokenizer, text: Text) -> Shard:
    texts, lasts, inside_word = text
    dtype, groups = "<u2" if tokenizer.size <= 2**16 else "<u4", []
    lengths: list[int] = []
    for group in _groups(texts):
        symbols = list(tokenizer.tokenize_many(group))
        lengths += map(len, symbols)
        groups.append(_checked(itertools.chain.from_iterable(symbols), tokenizer).astype(dtype))
    ends = np.cumsum(lengths)[lasts]
    ids = np.insert(np.concatenate(groups), ends, tokenizer.eos)
    totals = {"tokens": len(ids), "documents": len(ends), "bytes": 0, "words": 0}
    for chunk, last in zip(texts, lasts, strict=True):  # Each EOS is one more word.
        totals["bytes"] += len(utf8(chunk))
        totals["words"] += len(chunk.split()) + last - (inside_word and not chunk[0].isspace())
        inside_word = is_open(chunk, last)
    columns = {"ends": (ends + np.arange(1, len(ends) + 1)).astype(np.int32)}
    return Shard(ids, columns | counted_targets(np.bincount(ids)), totals)


def is_open(text: str, last: bool) -> bool:
    return not last and not text[-1].isspace()


def _checked(symbols: Iterable[int], tokenizer: Tokenizer) -> Ids:
    ids = np.fromiter(symbols, np.int64)
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.size:
        raise LmloomError(f"{tokenizer} gave an id outside its vocabulary of {tokenizer.size}")
    return ids


def _groups(texts: list[str]) -> Iterator[list[str]]:
    sizes = np.cumsum([len(text) + OVERHEAD for text in texts])
    edges = np.flatnonzero(np.diff(sizes // _GROUP)) + 1
    return (texts[start:stop] for start, stop in itertools.pairwise([0, *edges, len(texts)]))
