"""How running text is divided into pieces for the token cache."""

import functools
import hashlib
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lmloom._config.serialize import identity_of, learned_state
from lmloom._data.cache import PIECE, Job, Piece, key_of
from lmloom._data.chunks import Chunk, utf8
from lmloom._data.encoding import OVERHEAD, encoded, is_open
from lmloom._data.splits import TextSplit
from lmloom._interfaces.tokenizer import Tokenizer

ByFile = Callable[[], Iterable[tuple[str, Chunk]]]

_FEW_FILES, _LARGE_FILE = 256, 2**20


def tokenizer_key(tokenizer: Tokenizer) -> str:
    return key_of(identity_of(tokenizer), learned_state(tokenizer), tokenizer.size)


def described(tokenizer: Tokenizer) -> str:
    table = identity_of(tokenizer).table
    return f"{table.get('name', table['type'])}, a vocabulary of {tokenizer.size:,}"


def text_job(split: TextSplit, tokenizer: Tokenizer) -> Job:
    files, whole = str(split.files), split.whole
    key = key_of(split.fingerprint, tokenizer_key(tokenizer), _probe(tokenizer, whole.opening))
    count = len(whole.sources)
    return job_for(split.chunks_by_file, tokenizer, key, split.name, files, split.size, count)


def job_for(
    chunks: ByFile, tokenizer: Tokenizer, key: str, name: str, files: str, size: int, count: int
) -> Job:
    """For the `chunks` of `count` files."""

    def pieces() -> Iterator[Piece]:
        identity, inside_word = tokenizer_key(tokenizer), False
        for some in _divided(chunks(), by_every_file=count <= _FEW_FILES):
            texts, lasts = [chunk.text for chunk in some], [chunk.last for chunk in some]
            digest = hashlib.sha256(np.array([*map(len, texts), *lasts]).data)
            digest.update(raw := utf8("".join(texts)))
            facts = digest.hexdigest(), inside_word, identity, _probe(tokenizer, texts[0])
            yield Piece(key_of(*facts), len(raw), (texts, lasts, inside_word))
            inside_word = is_open(texts[-1], lasts[-1])

    convert = functools.partial(encoded, tokenizer)
    about = {"split": name, "files": files, "tokenizer": described(tokenizer)}
    return Job(key=key, size=size, pieces=pieces, convert=convert, **about)


def _probe(tokenizer: Tokenizer, text: str) -> list[int]:
    """Edited code shows in its plugin's source or, for a bare class, in some ids."""
    return [int(symbol) for symbol in tokenizer.tokenize(text)]


def _divided(chunks: Iterable[tuple[str, Chunk]], *, by_every_file: bool) -> Iterator[list[Chunk]]:
    """A piece ends with its file, so that one more file moves no other's edges.

    Many small files share pieces instead. Their own text says which of them end one.
    """
    piece: list[Chunk] = []
    size = 0
    for _, own in itertools.groupby(chunks, operator.itemgetter(0)):
        in_file = 0
        for _, chunk in own:
            if size >= PIECE:
                yield piece
                piece, size = [], 0
            piece.append(chunk)
            size, in_file = size + len(chunk.text) + OVERHEAD, in_file + len(chunk.text)
        if by_every_file or zlib.crc32(utf8(chunk.text)) / 2**32 < in_file / _LARGE_FILE:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece
