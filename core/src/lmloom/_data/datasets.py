"""A tokenised split as items that a loader can ask for: windows, documents or examples."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lmloom._config.spec import Spec, training_window
from lmloom._data.lengths import document_spans, losses
from lmloom._data.rows import Framer, StoredRow
from lmloom._data.spool import spooled
from lmloom._data.tokens import Ids, Tokens
from lmloom._data.windows import Window, collate
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import WINDOWS, Batch
from lmloom._interfaces.example import Example
from lmloom._interfaces.loader import Dataset
from lmloom._interfaces.state import Carry

# Scoring and generation start from BOS, which a stream of long documents hardly ever shows.
# So BOS replaces the first input of some windows, until one window in this many has one.
BOS_PERIOD = 16


class StreamDataset(Dataset):
    """A ring: the EOS that ends its last document starts its first. So no window is short."""

    stream = True

    def __init__(self, text: Tokens, context: int, bos: int) -> None:
        self.text, self.context, self.bos, self.tokens = text, context, bos, len(text)
        self.lengths = np.broadcast_to(context, -(-len(text) // context))
        self._bos_share = max(1 / BOS_PERIOD - text.totals["documents"] / len(self), 0)

    def batch(self, items: Iterable[int]) -> Batch:
        numbers = np.fromiter(items, np.int64)
        return self.windows(numbers * self.context, numbers)

    def windows(self, starts: ArrayLike, numbers: ArrayLike, *, carry: bool = False) -> Batch:
        numbers, share = np.asarray(numbers), self._bos_share
        from_bos = np.floor((numbers + 1) * share) > np.floor(numbers * share)  # evenly spread
        firsts = np.asarray(starts).tolist()
        rows = np.array([self.text.ring(at - 1, self.context + 1) for at in firsts], np.int64)
        rows[:, 0] = np.where(from_bos, self.bos, rows[:, 0])
        batch = Batch.from_ids(torch.from_numpy(rows))
        return attrs.evolve(batch, carry=Carry(follows=not from_bos)) if carry else batch


class DocumentDataset(Dataset):
    """Each document starts from BOS. An item is a document, or a part of a long one."""

    def __init__(self, text: Tokens, spec: Spec) -> None:
        self.text, self.bos = text, spec.tokenizer.bos
        self.context = spec.targets_in(training_window(spec))
        self._owners, self._starts, self._stops, _ = document_spans(text, spec)
        self._follows = np.diff(self._owners, prepend=-1) == 0
        self.lengths = self._stops - self._starts
        if spec.data and spec.data.too_long == "legacy":  # Its order goes by the uncut lengths.
            self.lengths = np.diff(text.edges())
        self.tokens = int(self.lengths.sum())

    def batch(self, items: Iterable[int]) -> Batch:
        return collate([*map(self._window, items)], self.bos)

    def _window(self, item: int) -> Window:
        """A later part starts from the token before it."""
        before = int(self._follows[item])
        ids = self.text[self._starts[item] - before : self._stops[item]]
        return Window(ids, before, len(ids), owner=int(self._owners[item]))


class ExampleDataset(Dataset):
    """Examples as a head lays them out. Their `records` are made here, unless they are given.

    An item is one row or, where the data has answers, the `group` of rows that share a prompt.
    `notes` has what the objective has noted of each example. `examples` lacks any that were
    dropped, and `lost` counts those and the ones that were cut. Unless it `may_drop`, every example
    needs its rows.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        framer: Framer,
        records: Tokens | None = None,
        *,
        may_drop: bool = True,
    ) -> None:
        self.examples, self.records = examples, records or Tokens([framer(examples)])
        rows, excessive = self.records.column("rows"), self.records.column("excessive")
        dropped = (excessive > 0) & (rows == 0)
        if dropped.any():
            if framer.limit.too_long == "refuse" or dropped.all() or not may_drop:
                place, lengths = examples[int(dropped.argmax())].place(), excessive[dropped]
                raise framer.limit.refusal(place, lengths, len(examples), may_drop=may_drop)
            self.examples, rows = spooled(itertools.compress(examples, ~dropped)), rows[~dropped]
        self.lost = losses(int(dropped.sum()), int((excessive[~dropped] > 0).sum()))
        self.context, self.bos = framer.framing.context, framer.framing.tokenizer.bos
        self.prompts = framer.framing._prompts
        self.notes: Sequence[Tensor] = []
        self._edges = self.records.edges()
        self._first_rows, self._first_targets = _edges(rows), _edges(self.records.column("targets"))
        self.tokens = int(self._first_targets[-1])
        self.group = int(rows[0]) if len(rows) and framer.head.takes == "tokens" else 1
        if self.group > 1 and (rows != self.group).any():
            raise LmloomError("every context must have the same number of answers")
        self.lengths = self.records.column("lengths").reshape(-1, self.group).max(1)
        self.cut_rows = np.flatnonzero(self.records.column("cut"))

    @property
    def counts(self) -> list[int]:
        """Each example's number of targets."""
        return [*np.diff(self._first_targets[self._first_rows]).tolist()]

    @property
    def targets(self) -> Tensor:
        return _joined([self.row(number) for number in range(self._first_rows[-1])])

    def row(self, number: int) -> StoredRow:
        return StoredRow.of(self.records[self._edges[number] : self._edges[number + 1]])

    def _owners(self, rows: ArrayLike) -> Ids:
        return np.asarray(np.searchsorted(self._first_rows, rows, side="right") - 1)

    def rows_of(self, items: Iterable[int]) -> list[int]:
        return [item * self.group + offset for item in items for offset in range(self.group)]

    def batch(self, items: Iterable[int]) -> Batch:
        rows = [*map(self.row, numbers := self.rows_of(items))]
        lengths = np.array([[len(row.ids)] for row in rows])
        real = np.arange(lengths.max()) < lengths
        ids, scored = np.full(real.shape, self.bos), np.zeros_like(real)
        ids[real] = np.concatenate([row.ids for row in rows])
        for index, row in enumerate(rows):
            scored[index, row.places] = True
        mask = torch.from_numpy(scored)
        extras = {"owner": torch.from_numpy(owners := self._owners(numbers))}
        if any(len(row.windows) for row in rows):
            extras[WINDOWS] = _windows(rows, real.shape[1])
        if self.notes:
            firsts = self._first_targets[numbers] - self._first_targets[self._first_rows[owners]]
            places = zip(owners.tolist(), firsts.tolist(), rows, strict=True)
            notes = [self.notes[owner][first:][: len(row.targets)] for owner, first, row in places]
            extras["notes"] = _spread(torch.cat(notes), mask)
        return Batch(
            ids=torch.from_numpy(ids).long(),
            targets=_spread(_joined(rows), mask),
            real=None if real.all() else torch.from_numpy(real),
            scored=mask,
            prefix=torch.tensor([row.prefix for row in rows]),
            group=self.group,
            extras=extras,
            examples=[self.examples[i] for i in owners.tolist() if self.prompts],
        )

    def by_length(self, batch_tokens: int) -> Iterator[list[int]]:
        """Every item once, in groups that need little padding."""
        order, start = np.argsort(-self.lengths, kind="stable"), 0
        while start < len(order):
            size = max(batch_tokens // self.group // self.lengths[order[start]], 1)
            yield order[start : start + size].tolist()
            start += size


def _windows(rows: Sequence[StoredRow], time: int) -> Tensor:
    """As `WINDOWS` describes them. A short text is one window."""
    plan = np.zeros((len(rows), time, 3), np.int64)
    for own, row in zip(plan, rows, strict=True):
        windows = row.windows if len(row.windows) else [(len(row.ids), row.prefix, row.places[0])]
        lengths = np.asarray(windows)[:, 0]
        own[np.cumsum(lengths) - lengths] = windows
    return torch.from_numpy(plan)


def _edges(sizes: Ids) -> Ids:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _joined(rows: Sequence[StoredRow]) -> Tensor:
    targets = torch.from_numpy(np.concatenate([row.targets for row in rows]))
    return targets.float() if targets.is_floating_point() else targets.long()


def _spread(values: Tensor, scored: Tensor) -> Tensor:
    """The inverse of `Batch.pick`, with 0 where nothing is scored."""
    spread = values.new_zeros(*scored.shape, *values.shape[1:])
    spread[scored] = values
    return spread
