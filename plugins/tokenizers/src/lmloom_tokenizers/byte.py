"""Bytes as symbols."""

from collections.abc import Sequence

import attrs

import lmloom
from lmloom_tokenizers import portable

BYTES = tuple(bytes([value]) for value in range(256))


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@attrs.frozen
class Byte(lmloom.Tokenizer):
    """One symbol for each byte, whose id is its value. It needs no fitting and loses nothing."""

    lossless = True

    @property
    def vocabulary(self) -> Sequence[bytes]:
        return BYTES

    def tokenizer_json(self) -> str:
        return portable.by_character(self.vocabulary)

    def tokenize(self, text: str) -> Sequence[int]:
        return utf8(text)
