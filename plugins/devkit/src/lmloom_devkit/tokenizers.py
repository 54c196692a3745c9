"""The laws of tokenizers."""

import copy
import functools
import numbers
from collections.abc import Iterator

import lmloom
from lmloom_devkit.laws import Bench, law, require
from lmloom_devkit.stand_ins import TEXT

# Short ones first, so that a counter-example is small.
_SPACES = [" ", "a b", "a  b", " a ", "a\n", "a\r\n\tb"]
SEEN = ["", "a", "A", *_SPACES, "é", "日本", "🙂", "The dog, 12!"]
UNSEEN = ["q", "ß", "e\u0301", "\0", "\udcff", "👩‍🔬", "<|endoftext|> <unk> [MASK]", "z" * 300]


class TokenizerBench(Bench):
    part: lmloom.Tokenizer

    def _fit(self) -> lmloom.Tokenizer:
        fitted = copy.deepcopy(self.part).fit(iter([TEXT, *SEEN]))
        require(isinstance(fitted, lmloom.Tokenizer), f"fit returns {fitted!r}, not a tokenizer")
        return fitted

    @functools.cached_property
    def fitted(self) -> lmloom.Tokenizer:
        return self._fit()

    def _encodings(self) -> Iterator[tuple[str, list[int]]]:
        """A tokenizer may refuse what it has never seen."""
        for text in [*SEEN, *UNSEEN, TEXT]:
            try:
                yield text, self.fitted.encode(text)
            except lmloom.LmloomError:
                if text not in UNSEEN:
                    raise

    def _require_same_ids(self, other: lmloom.Tokenizer, story: str) -> None:
        for text, ids in self._encodings():
            again = other.encode(text)
            require(again == ids, f"{text[:30]!r} gives {ids[:8]}, but {story} {again[:8]}")
        require(list(other.vocabulary) == list(self.fitted.vocabulary), f"{story} other symbols")

    @law("`vocabulary`, and what `tokenize` does with text outside it")
    def ids(self) -> None:
        """Each id stands for some bytes in the vocabulary, and no text gives EOS."""
        size, eos = self.fitted.size, self.fitted.eos
        for symbol in self.fitted.vocabulary:
            require(isinstance(symbol, bytes), f"the vocabulary holds {symbol!r}, not bytes")
        for text, ids in self._encodings():
            for i in ids:
                valid = isinstance(i, numbers.Integral) and 0 <= i < size and i != eos
                require(valid, f"{text[:30]!r} gives {i!r}; there are {size} ids, and {eos} is EOS")

    @law("randomness or a counter in `fit` or `tokenize`, and any `tokenize_many`")
    def deterministic(self) -> None:
        """The same text gives the same ids: again, in a batch, and after fitting again."""
        self._require_same_ids(self.fitted, "the next time")
        self._require_same_ids(self._fit(), "a second fit has")
        alone = dict(self._encodings())
        together = self.fitted.tokenize_many([*alone])
        for (text, ids), many in zip(alone.items(), together, strict=True):
            require(list(many) == ids, f"{text[:30]!r} gives {ids[:8]}, in a batch {[*many][:8]}")

    @law("`fit`, which must keep all that it learns in `lmloom.learned` fields")
    def reloads(self) -> None:
        """Saved and loaded, it gives the same ids."""
        reloaded = lmloom.testing.reloaded(self.part, fitted=self.fitted)
        self._require_same_ids(reloaded, "once reloaded it has")

    @law("`decode_bytes`, or the claim", applies=lambda part: part.lossless)
    def round_trip(self) -> None:
        """If it claims to be `lossless`, any bytes that it takes come back as they were."""
        for text, ids in self._encodings():
            given, back = text.encode(errors="surrogateescape"), self.fitted.decode_bytes(ids)
            require(back == given, f"{given[:30]!r} comes back as {back[:30]!r}")
