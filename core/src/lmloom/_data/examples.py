"""Examples as a head lays them out, and their batches."""

import array
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmloom._config.serialize import fingerprint
from lmloom._data.default_parts import chat_template
from lmloom._data.fitting import Fitted, Fitter, Limit
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import WINDOWS, Batch
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.corpus import Dataset, Ids, Tokenised, Windows
from lmloom._interfaces.data import Example
from lmloom._interfaces.head import Framing, Head
from lmloom._interfaces.spec import Spec
from lmloom._interfaces.tokenizer import utf8
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog

T = TypeVar("T")
Array = NDArray[Any]

_TOKENISED_AT_ONCE = 1024  # examples
_COLUMNS = ("rows", "excessive", "turns", "words", "lengths", "targets", "cut", "floats")


class _StoredRow(NamedTuple):
    """A `Row` as arrays. `windows` is [windows, 3], as in `Fitted`."""

    ids: Array
    places: Array
    targets: Array
    prefix: int
    windows: Array

    @classmethod
    def of(cls, words: Array) -> Self:
        length, count, prefix, windows, is_float, dimensions = words[:6].tolist()
        sizes = [6, dimensions, length, count, 3 * windows]
        _, shape, ids, places, plan, targets = np.split(words, [*itertools.accumulate(sizes)])
        typed = targets.view(np.float32 if is_float else np.int32).reshape(shape.tolist())
        return cls(ids, places, typed, prefix, plan.reshape(-1, 3))


@attrs.frozen
class Framer:
    """Turns examples into one array of 32-bit words, row after row, and columns that describe it.

    For each example there are its "rows", its "turns", and as "excessive" its length if it is too
    long. For each row there are its "words", "lengths" and "targets", and whether it is "cut" or
    has "floats". "symbols" and "counts" say how often each class is a target.
    """

    head: Head
    framing: Framing
    too_long: str

    @classmethod
    def of(cls, spec: Spec, limit: Limit) -> Self:
        framing = Framing(
            tokenizer=spec.tokenizer,
            context=limit.tokens,
            causal=spec.encoder.direction == "causal",
            end_prompt=spec.model.end_prompt,
            _template=chat_template() if catalog().matches("chat_template", DEFAULT) else None,
            _prompts=spec.objective.answers is None and spec.objective.needs_prepare,
        )
        return cls(spec.head, framing, limit.too_long)

    @property
    def fingerprint(self) -> str:
        others = attrs.evolve(self.framing, tokenizer=None)  # type: ignore[arg-type]
        parts = fingerprint(self.head), fingerprint(self.framing.tokenizer)
        return ascii([parts, others, self.too_long])

    def __call__(self, examples: Sequence[Example]) -> tuple[Array, dict[str, Array]]:
        words, classes = array.array("i"), array.array("i")
        columns = {name: array.array("i") for name in _COLUMNS}
        for example, rows, excessive, windows in self._fitted(examples):
            columns["rows"].append(len(rows))
            columns["excessive"].append(excessive)
            columns["turns"].append(_turns(example) if rows else 0)
            for ids, places, given, prefix, cut in rows:
                targets, before = np.array(given), len(words)
                is_float = bool(targets.size and targets.dtype.kind == "f")
                raw = targets.astype("f" if is_float else "i").tobytes()
                header = len(ids), len(places), prefix, len(windows), is_float, targets.ndim
                words.extend(itertools.chain(header, targets.shape, ids, places, *windows))
                words.frombytes(raw)
                if not (is_float or self.head.has_own_loss):
                    classes.frombytes(raw)
                columns["words"].append(len(words) - before)
                columns["lengths"].append(len(ids))
                columns["targets"].append(len(targets))
                columns["cut"].append(bool(cut))
                columns["floats"].append(is_float)
        known = np.asarray(classes)
        symbols, counts = np.unique(known[known >= 0], return_counts=True)
        arrays = {name: np.asarray(column) for name, column in columns.items()}
        return np.asarray(words), arrays | {"symbols": symbols, "counts": counts}

    def _fitted(self, examples: Sequence[Example]) -> Iterator[Fitted]:
        fit = Fitter(self.head, self.framing, self.too_long)
        for start in range(0, len(examples), _TOKENISED_AT_ONCE):
            group = examples[start : start + _TOKENISED_AT_ONCE]
            texts = [self._texts(example) for example in group]
            encoded = iter(self.framing.tokenizer.tokenize_many([*itertools.chain(*texts)]))
            for example, own in zip(group, texts, strict=True):
                try:
                    yield fit(example, [list(ids) for ids in itertools.islice(encoded, len(own))])
                except ValueError as error:  # As `float` raises for a target that is no number.
                    raise LmloomError(f"{example.place()}: {error}") from error

    def _texts(self, example: Example) -> Sequence[str]:
        if (texts := self.head.texts(example)) is None:
            raise LmloomError(
                f"{example.place()}: {len(example.texts)} texts and {len(example.targets)} "
                f"targets make no example for a head that predicts {self.head.outputs}"
            )
        return texts


class ExampleDataset(Dataset, Tokenised):
    """Examples as the spec's head lays them out, in memory unless a subclass stores them.

    An item is one row or, where the data has answers, the group of rows that share a prompt.
    `examples` lacks any that were dropped as too long. Unless it `may_drop`, those are refused.
    """

    def __init__(
        self,
        spec: Spec,
        examples: Sequence[Example],
        limit: Limit | None = None,
        *,
        may_drop: bool = True,
    ) -> None:
        limit = limit or Limit.of(spec)
        self.spec, self.context, self._framer = spec, limit.tokens, Framer.of(spec, limit)
        self._words, self._columns = self.lay_out(examples, self._framer)
        rows, excessive = self._columns["rows"], self._columns["excessive"]
        dropped = (excessive > 0) & (rows == 0)
        if dropped.any():
            if limit.too_long == "refuse" or dropped.all() or not may_drop:
                place, lengths = examples[int(dropped.argmax())].place(), excessive[dropped]
                raise limit.refusal(place, lengths.tolist(), len(examples), may_drop=may_drop)
            examples, rows = self.keep(itertools.compress(examples, ~dropped), 256), rows[~dropped]
        self.examples = examples
        lost = {"dropped_examples": dropped, "cut_examples": excessive[~dropped] > 0}
        self.counts = {"examples": len(examples)}
        self.counts |= {name: int(flags.sum()) for name, flags in lost.items() if flags.any()}

        self._notes: Sequence[Tensor] = []
        self._first_words = _edges(self._columns["words"])  # of each row
        self._first_targets = _edges(self._columns["targets"])  # of each row
        self._first_rows = _edges(rows)  # of each example
        self._group = int(rows[0]) if len(rows) and spec.head.takes == "tokens" else 1
        if self._group > 1 and (rows != self._group).any():
            raise LmloomError("every context must have the same number of answers")
        self.tokens = int(self._first_targets[-1])
        self.lengths = self._columns["lengths"].reshape(-1, self._group).max(1)

    def lay_out(self, examples: Sequence[Example], framer: Any) -> tuple[Ids, Mapping[str, Array]]:
        """Return `framer(examples)`: an array of words, and a dict of columns.

        A subclass may call it on runs of the examples, in any process, and cache the results under
        `framer.fingerprint`. It then joins the words and each column end to end.
        """
        words, columns = framer(examples)
        return words, columns

    def keep(self, items: Iterable[T], together: int) -> Sequence[T]:
        """Return a list of examples or notes. A subclass may store them, so many `together`."""
        return list(items)

    def sizes(self) -> dict[str, int]:
        """Count its `records`, any `turns`, and the `tokens` and `targets` of its rows."""
        turns = int(self._columns["turns"].sum())
        return {
            "records": len(self.examples),
            **({"turns": turns} if turns else {}),
            "tokens": int(self._columns["lengths"].sum()),
            "targets": self.tokens,
        }

    def frequencies(self) -> Array | None:
        """Count how often each class is a target, if the targets are classes."""
        if self.spec.head.has_own_loss or self._columns["floats"].any():
            return None
        symbols, counts = self._columns["symbols"], self._columns["counts"]
        return np.bincount(symbols, counts, self.spec.classes).astype(np.int64)

    def totals(self) -> dict[str, int]:
        """Count the answers, a cut one as far as its tokens go, or else the texts."""
        answers, size, words = self.spec.head.takes == "tokens", 0, 0
        texts = (example.targets if answers else example.texts for example in self.examples)
        cut = set(np.flatnonzero(self._columns["cut"]).tolist())
        for number, text in enumerate(itertools.chain.from_iterable(texts)):
            if answers and number in cut:
                text = self.spec.tokenizer.decode(self._row(number).targets.tolist())
            size, words = size + len(utf8(text)), words + len(text.split()) + 1
        return {"tokens": self.tokens, "bytes": max(size, 1), "words": words}

    def annotate(self, notes: Iterable[Tensor]) -> None:
        self._notes = self.keep(notes, 1)

    def batches(self, windows: Windows, size: int) -> Iterator[Batch]:
        order, start = np.argsort(-self.lengths, kind="stable"), 0
        while start < len(order):
            count = max(size // self._group // self.lengths[order[start]], 1)
            yield self.batch(order[start : start + count].tolist())
            start += count

    def batch(self, items: Iterable[int]) -> Batch:
        numbers = [item * self._group + offset for item in items for offset in range(self._group)]
        rows = [self._row(number) for number in numbers]
        lengths = np.array([[len(row.ids)] for row in rows])
        real = np.arange(lengths.max()) < lengths
        ids = np.full(real.shape, self.spec.tokenizer.bos)
        ids[real] = np.concatenate([row.ids for row in rows])
        places = np.zeros_like(real)
        for index, row in enumerate(rows):
            places[index, row.places] = True
        scored = torch.from_numpy(places)
        targets = torch.from_numpy(np.concatenate([row.targets for row in rows]))

        owners = np.searchsorted(self._first_rows, numbers, side="right") - 1
        starts = self._first_targets[numbers] - self._first_targets[self._first_rows[owners]]
        extras = {"owner": torch.from_numpy(owners), "start": torch.from_numpy(starts)}
        if any(len(row.windows) for row in rows):
            extras[WINDOWS] = _windows(rows, real.shape[1])
        if self._notes:
            notes = [
                self._notes[owner][start : start + len(row.targets)]
                for owner, start, row in zip(owners.tolist(), starts.tolist(), rows, strict=True)
            ]
            extras["notes"] = _spread(torch.cat(notes), scored)
        are_prompts = self._framer.framing._prompts
        return Batch(
            ids=torch.from_numpy(ids).long(),
            targets=_spread(
                targets.float() if targets.is_floating_point() else targets.long(), scored
            ),
            real=None if real.all() else torch.from_numpy(real),
            scored=scored,
            prefix=torch.tensor([row.prefix for row in rows]),
            group=self._group,
            extras=extras,
            examples=[self.examples[owner] for owner in owners.tolist()] if are_prompts else [],
        )

    def _row(self, number: int) -> _StoredRow:
        return _StoredRow.of(self._words[self._first_words[number] : self._first_words[number + 1]])


def _turns(example: Example) -> int:
    if not isinstance(example, Conversation):
        return 0
    return len(example.messages) + sum(map(len, example.answers))


def _windows(rows: Sequence[_StoredRow], time: int) -> Tensor:
    """Describe the rows' windows as `WINDOWS` says. A short text is one window."""
    plan = np.zeros((len(rows), time, 3), np.int64)
    for own, row in zip(plan, rows, strict=True):
        windows = row.windows if len(row.windows) else [(len(row.ids), row.prefix, row.places[0])]
        lengths = np.asarray(windows)[:, 0]
        own[np.cumsum(lengths) - lengths] = windows
    return torch.from_numpy(plan)


def _edges(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _spread(values: Tensor, scored: Tensor) -> Tensor:
    """The inverse of `Batch.pick`, with 0 where nothing is scored."""
    spread = values.new_zeros(*scored.shape, *values.shape[1:])
    spread[scored] = values
    return spread
