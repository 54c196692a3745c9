"""Drafters: one that copies from the text so far, and one that asks a smaller model."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
from torch import Tensor

import lmloom


@attrs.frozen
class Lookup(lmloom.Drafter):
    """Finds the latest of the longest matches for the text's end, and drafts what followed it.

    It suits an answer that repeats its prompt, as in editing or quoting (Saxena, 2023).
    """

    cost = 0.0

    shortest: int = lmloom.option(3, "The fewest tokens that count as a match.", at_least=1)
    longest: int = lmloom.option(12, "A match gains nothing by more than these.", at_least=1)

    def __attrs_post_init__(self) -> None:
        if self.shortest > self.longest:
            raise ValueError("shortest cannot be more than longest")

    def draft(
        self, model: lmloom.Network, ids: Sequence[int], hidden: Tensor, count: int
    ) -> Sequence[int]:
        text, after = "".join(map(chr, ids)), len(ids)  # A string has the fastest search.
        for length in range(self.shortest, min(self.longest, len(ids) - 1) + 1):
            start = text.rfind(text[-length:], 0, min(after, len(ids) - 1))
            if start < 0:
                break
            after = start + length
        return [*itertools.islice(itertools.cycle(ids[after : after + count]), count)]


@attrs.frozen(slots=False)
class SmallerModel(lmloom.Drafter):
    """Drafts the likeliest tokens of a much smaller model, which has the same tokens."""

    model: Any = lmloom.option(attrs.NOTHING, 'A run folder or "hf:NAME", or in Python a model.')

    @functools.cached_property
    def _suiting(self) -> dict[lmloom.Network, lmloom.Model]:
        return {}

    def start(self, model: lmloom.Network) -> lmloom.Drafter:
        if model not in self._suiting:
            self._suiting[model] = self._loaded_for(model)
        smaller = self._suiting[model]
        return _Asking(lmloom.Reader(smaller), _bytes(smaller) / _bytes(model))

    def _loaded_for(self, model: lmloom.Network) -> lmloom.Model:
        smaller = self.model
        if not isinstance(smaller, lmloom.Model):
            try:
                smaller = lmloom.load(os.fspath(smaller), device=str(model.device), weights="auto")
            except lmloom.LmloomError as error:
                names = (part["name"] for part in lmloom.list_parts("drafter"))
                others = ", ".join(name for name in names if name != "model")
                cause = str(error).removesuffix(".")
                raise lmloom.LmloomError(f"draft: {cause}. The drafters are: {others}.") from None
        if smaller.spec.head.judges or smaller.spec.objective.masked:
            raise lmloom.LmloomError("draft: that model does not predict the next token")
        ours, theirs = model.tokenizer, smaller.tokenizer
        if ours.size != theirs.size or any(
            ours.decode_bytes([symbol]) != theirs.decode_bytes([symbol])
            for symbol in range(ours.size)
        ):
            raise lmloom.LmloomError(
                "draft: that model has other tokens. Train one with tokenizer.from set to this "
                'model, or use "lookup".'
            )
        return smaller

    def draft(
        self, model: lmloom.Network, ids: Sequence[int], hidden: Tensor, count: int
    ) -> Sequence[int]:
        return self.start(model).draft(model, ids, hidden, count)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(model=lmloom.build({"tokenizer": "byte", "encoder": {"width": 16}}))]

    def law_spec(self) -> Mapping[str, Any]:
        return {"tokenizer": self.model.tokenizer}

    def law_exemptions(self) -> Mapping[str, str]:
        return {"options": "Its example is a model in memory, which no file can name."}


@attrs.define
class _Asking(lmloom.Drafter):
    reader: lmloom.Reader
    cost: float

    def draft(
        self, model: lmloom.Network, ids: Sequence[int], hidden: Tensor, count: int
    ) -> Sequence[int]:
        text = [*ids]
        for place in range(count):
            text.append(int(self.reader.logits(text, keep=place == 0).argmax()))
        return text[len(ids) :]


def _bytes(model: lmloom.Network) -> float:
    """About what a step reads. A small model takes longer than its weights would say."""
    return 2**22 + sum(share * weight.nbytes for weight, share in model.active_shares().items())
