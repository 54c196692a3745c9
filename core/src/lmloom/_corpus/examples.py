"""A split of examples, tokenised and held in memory, and its batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lmloom._corpus.framing import UNLABELLED, Framer, Row
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.example import Example
from lmloom._spec.schema import Spec

if TYPE_CHECKING:
    from lmloom._network.network import Network

_GROUP = 1024  # examples handed to the tokenizer at once


class ExampleSet:
    """`rows[i]` comes from `examples[owners[i]]`. Its length is the number of its targets.

    Batches are made of items. An item is a row, or the `group` of rows that answer one context.
    """

    def __init__(self, examples: Sequence[Example], spec: Spec) -> None:
        self.examples, self.spec = examples, spec
        framer = Framer(spec)
        framed = [rows for group in self._groups() for rows in framer.rows(group)]
        self.rows: list[Row] = [row for rows in framed for row in rows]
        self.owners = np.repeat(np.arange(len(framed)), [len(rows) for rows in framed])
        self.counts = [sum(len(row.targets) for row in rows) for rows in framed]
        self.group = len(framed[0]) if framed and spec.head.outputs in ("tokens", "reward") else 1
        if self.group > 1 and any(len(rows) != self.group for rows in framed):
            raise LmloomError("every context must have the same number of answers")
        self.lengths = np.reshape([len(row.ids) for row in self.rows], (-1, self.group)).max(1)
        self.notes: list[Tensor] = []
        if cut := [index for index, rows in enumerate(framed) if any(row.cut for row in rows)]:
            warnings.warn(
                f"{len(cut):,} of {len(examples):,} examples are cut to the context of "
                f"{spec.model.context} tokens. The first is {examples[cut[0]].place()}.",
                stacklevel=1,
            )

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def targets(self) -> Tensor:
        return torch.from_numpy(np.concatenate([row.targets for row in self.rows])).long()

    @property
    def frequencies(self) -> list[int]:
        known = (targets := self.targets)[targets != UNLABELLED]
        return known.bincount(minlength=self.spec.classes).tolist()

    def annotate(self, model: Network, tick: Callable[[int], None] = lambda done: None) -> None:
        for notes in self.spec.objective.annotate(model, self.examples):
            self.notes.append(notes)
            tick(len(self.notes))

    def rows_of(self, items: Iterable[int]) -> list[int]:
        return [item * self.group + offset for item in items for offset in range(self.group)]

    def batch(self, items: Iterable[int]) -> Batch:
        indices = self.rows_of(items)
        rows, owners = [self.rows[index] for index in indices], self.owners[indices]
        lengths = np.array([[len(row.ids)] for row in rows])
        real = np.arange(lengths.max()) < lengths
        ids, targets = np.full(real.shape, self.spec.tokenizer.bos), np.zeros(real.shape, np.int64)
        ids[real], scored = np.concatenate([row.ids for row in rows]), np.zeros_like(real)
        for index, row in enumerate(rows):
            scored[index, row.places], targets[index, row.places] = True, row.targets
        extras = {"owner": torch.from_numpy(owners)}
        if self.notes:
            own = zip(owners, rows, strict=True)
            notes = torch.cat([self.notes[o][row.first :][: len(row.targets)] for o, row in own])
            extras["notes"] = notes.new_zeros(*real.shape, *notes.shape[1:])
            extras["notes"][torch.from_numpy(scored)] = notes
        return Batch(
            ids=torch.from_numpy(ids).long(),
            targets=torch.from_numpy(targets),
            real=None if real.all() else torch.from_numpy(real),
            scored=torch.from_numpy(scored),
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

    def _groups(self) -> Iterator[Sequence[Example]]:
        return (self.examples[i : i + _GROUP] for i in range(0, len(self.examples), _GROUP))
