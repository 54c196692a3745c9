"""Text to ids and back."""

import abc
from collections.abc import Iterable, Sequence
from typing import Self

from lmloom._interfaces.part import Part, learned_of


class Tokenizer(Part):
    """Cuts text into symbols. Implement `vocabulary` and `tokenize`.

    Text is always a `str`. A byte that is not valid UTF-8 arrives as the lone surrogate that
    Python's "surrogateescape" error handler gives it.
    """

    kind = "tokenizer"

    lossless: bool = False
    """The claim that `decode_bytes` gives back exactly the bytes that were encoded."""

    @property
    @abc.abstractmethod
    def vocabulary(self) -> Sequence[bytes]:
        """The bytes that each id stands for. EOS is not among them."""

    @abc.abstractmethod
    def tokenize(self, text: str) -> Sequence[int]:
        """The ids of `text`, with no BOS or EOS."""

    def tokenize_many(self, texts: Sequence[str]) -> Iterable[Sequence[int]]:
        """`tokenize` for each text. Override it if a batch can be done faster."""
        return map(self.tokenize, texts)

    def fit(self, sample: Iterable[str]) -> Self:
        """A copy whose `learned` fields are filled in from a sample of the training text."""
        return self

    @property
    def size(self) -> int:
        """The number of symbols that a model can emit, EOS included."""
        return len(self.vocabulary) + 1

    @property
    def eos(self) -> int:
        return len(self.vocabulary)

    @property
    def stop_ids(self) -> Sequence[int]:
        """Further ids that end generation as EOS does. Everywhere else they are ordinary."""
        return ()

    @property
    def bos(self) -> int:
        """The first input of every context. It is EOS, which starts a document in a stream."""
        return self.eos

    @property
    def adds_bos(self) -> bool:
        """Whether other tools would start a text with BOS too. For GPT-2 they do not."""
        return True

    @property
    def separator(self) -> Sequence[int]:
        """The inputs between the two texts of a pair."""
        return [self.eos]

    @property
    def mask(self) -> int:
        """The input that hides a token from a masked model. It is no symbol, and has no logit."""
        return self.size

    @property
    def unknown(self) -> int | None:
        """The id that stands for any text outside the vocabulary, if some text is."""
        return None

    def spelling(self, symbol: int) -> str:
        """One symbol for people to read, with escapes for a part of a character."""
        spelled = b"<EOS>" if symbol == self.eos else self.vocabulary[symbol]
        return spelled.decode(errors="backslashreplace")

    def encode(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):
            text = text.decode(errors="surrogateescape")
        return list(self.tokenize(text))

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The bytes that `ids` spell. EOS spells nothing."""
        vocabulary, eos = self.vocabulary, self.eos
        return b"".join(vocabulary[symbol] for symbol in ids if symbol != eos)

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `ids` spell, with U+FFFD for bytes that are not valid UTF-8."""
        return self.decode_bytes(ids).decode(errors="replace")


def is_unfitted(tokenizer: Tokenizer) -> bool:
    fields = learned_of(type(tokenizer)).values()
    return bool(fields) and all(getattr(tokenizer, field.name) == field.default for field in fields)
