"""Words as symbols."""

import collections
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Self

import attrs

import lmloom
from lmloom_tokenizers import portable
from lmloom_tokenizers.byte import utf8

_WORDS = re.compile(r"\S+|\n")
_SPACED_LINE_END = re.compile(rb" ?\n ?")


@attrs.frozen
class Word(lmloom.Tokenizer):
    """One symbol for each of the commonest words, and one for all the others.

    A word is whatever lies between white space, punctuation included, and a line end is a word
    too. It loses rare words and spacing, so its bits per byte flatter it beside a tokenizer that
    loses nothing. `eval` counts the unknown tokens.
    """

    vocab_size: int = lmloom.option(
        10_000, "Symbols at most, unknown and EOS included.", at_least=2
    )
    min_count: int = lmloom.option(1, "Rarer words are unknown.", at_least=1)
    unknown_word: str = lmloom.option("<unk>", "How it is spelled, in the corpus too.")
    words: tuple[str, ...] = lmloom.learned(())

    def __attrs_post_init__(self) -> None:
        if self.unknown_word.split() != [self.unknown_word]:
            raise ValueError("unknown_word must be one word")

    def fit(self, sample: Iterable[str]) -> Self:
        counts = collections.Counter(word for text in sample for word in _WORDS.findall(text))
        del counts[self.unknown_word]
        common = [
            word for word, n in counts.most_common(self.vocab_size - 2) if n >= self.min_count
        ]
        return attrs.evolve(self, words=(self.unknown_word, *common))

    @property
    def unknown(self) -> int:
        return 0

    @functools.cached_property
    def vocabulary(self) -> Sequence[bytes]:
        return tuple(map(utf8, self.words))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def tokenizer_json(self) -> str:
        return portable.by_word(self.vocabulary, _WORDS.pattern, self.unknown_word)

    def tokenize(self, text: str) -> Sequence[int]:
        ids, unknown = self._ids, self.unknown
        return [ids.get(word, unknown) for word in _WORDS.findall(text)]

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        spaced = b" ".join(self.vocabulary[symbol] for symbol in ids if symbol != self.eos)
        return _SPACED_LINE_END.sub(b"\n", spaced)
