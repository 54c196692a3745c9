"""A tokenised split as items that a loader can ask for: windows, documents or examples."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lmloom._data.tokens import Ids, TokenFile
from lmloom._data.windows import Window, collate
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.example import Example
from lmloom._interfaces.head import Framing, Head, Row
from lmloom._interfaces.loader import Dataset
from lmloom._interfaces.state import Carry

# Scoring and generation start from BOS, which a stream of long documents hardly ever shows.
# So BOS replaces the first input of some windows, until one window in this many has one.
BOS_PERIOD = 16

_TOKENISED_AT_ONCE = 1024  # examples


class StreamDataset(Dataset):
    """A ring: the EOS that ends its last document starts its first. So no window is short."""

    stream = True

    def __init__(self, file: TokenFile, context: int, bos: int) -> None:
        self.file, self.context, self.bos, self.tokens = file, context, bos, len(file)
        self.lengths = np.broadcast_to(context, -(-len(file) // context))
        self._bos_share = max(1 / BOS_PERIOD - file.totals["documents"] / len(self), 0)

    def batch(self, items: Iterable[int]) -> Batch:
        numbers = np.fromiter(items, np.int64)
        return self.windows(numbers * self.context, numbers)

    def windows(self, starts: ArrayLike, numbers: ArrayLike, *, carry: bool = False) -> Batch:
        numbers, share = np.asarray(numbers), self._bos_share
        from_bos = np.floor((numbers + 1) * share) > np.floor(numbers * share)  # evenly spread
        places = (np.asarray(starts)[:, None] + np.arange(-1, self.context)) % self.tokens
        rows = self.file.ids()[places].astype(np.int64)
        rows[:, 0] = np.where(from_bos, self.bos, rows[:, 0])
        batch = Batch.from_ids(torch.from_numpy(rows))
        return attrs.evolve(batch, carry=Carry(follows=not from_bos)) if carry else batch


class DocumentDataset(Dataset):
    """Each document starts from BOS, and is cut to the context."""

    def __init__(self, file: TokenFile, context: int, bos: int) -> None:
        self.file, self.context, self.bos, self.tokens = file, context, bos, len(file)
        self.lengths = np.diff(file.edges())
        if cut := np.count_nonzero(self.lengths > context):
            warnings.warn(
                f"{cut:,} of {len(self):,} training examples are cut to the context of "
                f"{context} tokens. The longest has {self.lengths.max():,}; raise model.context "
                "to train on all of them whole.",
                stacklevel=1,
            )

    def batch(self, items: Iterable[int]) -> Batch:
        ids, edges = self.file.ids(), self.file.edges()
        documents = [(ids[edges[i] : edges[i + 1]], i) for i in items]
        windows = [Window(d, 0, min(len(d), self.context), owner=i) for d, i in documents]
        return collate(windows, self.bos)


class StoredRow(NamedTuple):
    """A `Row` in arrays. Its targets are those of example `owner`, from number `first` on."""

    ids: Ids
    places: Ids
    targets: NDArray[Any]
    prefix: int
    cut: bool
    owner: int
    first: int


class ExampleDataset(Dataset):
    """Examples as a head lays them out, in memory.

    An item is one row or, where the data has answers, the `group` of rows that share a prompt.
    `counts` has each example's number of targets, and `notes` what the objective has noted of it.
    """

    def __init__(self, examples: Sequence[Example], head: Head, framing: Framing) -> None:
        self.examples, self.context, self.bos = examples, framing.context, framing.tokenizer.bos
        framed = [_stored(rows, i) for i, rows in enumerate(_framed(examples, head, framing))]
        self.rows = [row for rows in framed for row in rows]
        self.counts = [sum(len(row.targets) for row in rows) for rows in framed]
        self.tokens = sum(self.counts)
        self.notes: list[Tensor] = []
        self.group = len(framed[0]) if framed and head.takes == "tokens" else 1
        if self.group > 1 and any(len(rows) != self.group for rows in framed):
            raise LmloomError("every context must have the same number of answers")
        self.lengths = np.reshape([len(row.ids) for row in self.rows], (-1, self.group)).max(1)
        if cut := list(dict.fromkeys(row.owner for row in self.rows if row.cut)):
            warnings.warn(
                f"{len(cut):,} of {len(examples):,} examples are cut to the context of "
                f"{self.context} tokens. The first is {examples[cut[0]].place()}.",
                stacklevel=1,
            )

    @property
    def targets(self) -> Tensor:
        return _joined(self.rows)

    def rows_of(self, items: Iterable[int]) -> list[int]:
        return [item * self.group + offset for item in items for offset in range(self.group)]

    def batch(self, items: Iterable[int]) -> Batch:
        rows = [self.rows[index] for index in self.rows_of(items)]
        lengths = np.array([[len(row.ids)] for row in rows])
        real = np.arange(lengths.max()) < lengths
        ids, scored = np.full(real.shape, self.bos), np.zeros_like(real)
        ids[real] = np.concatenate([row.ids for row in rows])
        for index, row in enumerate(rows):
            scored[index, row.places] = True
        mask = torch.from_numpy(scored)
        extras = {"owner": torch.tensor([row.owner for row in rows])}
        if self.notes:
            notes = [self.notes[row.owner][row.first :][: len(row.targets)] for row in rows]
            extras["notes"] = _spread(torch.cat(notes), mask)
        return Batch(
            ids=torch.from_numpy(ids).long(),
            targets=_spread(_joined(rows), mask),
            real=None if real.all() else torch.from_numpy(real),
            scored=mask,
            prefix=torch.tensor([row.prefix for row in rows]),
            group=self.group,
            extras=extras,
        )

    def by_length(self, batch_tokens: int) -> Iterator[list[int]]:
        """Every item once, in groups that need little padding."""
        order, start = np.argsort(-self.lengths, kind="stable"), 0
        while start < len(order):
            size = max(batch_tokens // self.group // self.lengths[order[start]], 1)
            yield order[start : start + size].tolist()
            start += size


def _framed(examples: Sequence[Example], head: Head, framing: Framing) -> Iterator[Iterable[Row]]:
    for start in range(0, len(examples), _TOKENISED_AT_ONCE):
        group = examples[start : start + _TOKENISED_AT_ONCE]
        texts = [_texts(example, head) for example in group]
        encoded = iter(framing.tokenizer.tokenize_many([text for own in texts for text in own]))
        for example, own in zip(group, texts, strict=True):
            ids = [list(each) for each in itertools.islice(encoded, len(own))]
            try:
                yield list(head.rows(example, ids, framing))
            except ValueError as error:  # Such as `float` raises for a target that is no number.
                raise LmloomError(f"{example.place()}: {error}") from error


def _texts(example: Example, head: Head) -> Sequence[str]:
    if (texts := head.texts(example)) is None:
        raise LmloomError(
            f"{example.place()}: {len(example.texts)} texts and {len(example.targets)} targets "
            f'make no example for head.outputs = "{head.outputs}"'
        )
    return texts


def _stored(rows: Iterable[Row], owner: int) -> list[StoredRow]:
    stored, first = [], 0
    for row in rows:
        ids, places, targets = (
            np.array(row.ids, np.int32),
            np.array(row.places, np.int32),
            np.array(row.targets),
        )
        targets = targets.astype(
            np.float32 if targets.size and targets.dtype.kind == "f" else np.int32
        )
        stored.append(StoredRow(ids, places, targets, row.prefix, row.cut, owner, first))
        first += len(targets)
    return stored


def _joined(rows: Sequence[StoredRow]) -> Tensor:
    targets = torch.from_numpy(np.concatenate([row.targets for row in rows]))
    return targets.float() if targets.is_floating_point() else targets.long()


def _spread(values: Tensor, scored: Tensor) -> Tensor:
    """The inverse of `Batch.pick`, with 0 where nothing is scored."""
    spread = values.new_zeros(*scored.shape, *values.shape[1:])
    spread[scored] = values
    return spread
