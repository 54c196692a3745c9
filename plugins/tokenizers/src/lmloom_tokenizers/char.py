"""Characters as symbols."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import attrs

import lmloom
from lmloom_tokenizers import portable
from lmloom_tokenizers.byte import BYTES, utf8


@attrs.frozen
class Char(lmloom.Tokenizer):
    """One symbol for each character of the training text.

    A character that it never saw is spelled in bytes, with a warning, so no text is lost and bits
    per byte stay honest. That takes 256 symbols, which ASCII characters share. With
    `unseen = "error"` there are the characters alone, and any other text is refused.
    """

    lossless = True

    unseen: Literal["bytes", "error"] = lmloom.option("bytes", "What becomes of a new character.")
    alphabet: str = lmloom.learned("")

    def fit(self, sample: Iterable[str]) -> Self:
        seen: set[str] = set()
        for text in sample:
            seen.update(text)
        return attrs.evolve(self, alphabet="".join(sorted(seen)))

    @functools.cached_property
    def vocabulary(self) -> Sequence[bytes]:
        fallback = BYTES if self.unseen == "bytes" else ()
        return tuple(dict.fromkeys([*fallback, *map(utf8, self.alphabet)]))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        ids = {symbol: index for index, symbol in enumerate(self.vocabulary)}
        return {character: ids[utf8(character)] for character in self.alphabet}

    def tokenizer_json(self) -> str:
        return portable.by_character(self.vocabulary)

    def tokenize(self, text: str) -> Sequence[int]:
        ids = self._ids
        try:
            return [ids[character] for character in text]
        except KeyError as new:
            self._meet(new.args[0])
            return [symbol for c in text for symbol in ([ids[c]] if c in ids else utf8(c))]

    def _meet(self, character: str) -> None:
        if self.unseen == "error":
            raise lmloom.LmloomError(
                f"the char tokenizer never saw {character!r} in training. Remove it, or train "
                'with tokenizer.unseen = "bytes".'
            ) from None
        # The message is the same for every character, so that Python shows it only once.
        warnings.warn(
            "the char tokenizer spells characters that it never saw in training as UTF-8 bytes",
            stacklevel=1,
        )
