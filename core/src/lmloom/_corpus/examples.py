"""A split of examples, tokenised and held in memory, and its batches."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lmloom._corpus.framing import UNLABELLED, Framer, Row
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.example import Example
from lmloom._spec.schema import Spec

_GROUP = 1024  # examples handed to a tokenizer or a teacher at once


class ExampleSet:
    """`rows[i]` comes from `examples[owners[i]]`. Its length is the number of its targets."""

    def __init__(self, examples: Sequence[Example], spec: Spec) -> None:
        self.examples, self.spec = examples, spec
        framer = Framer(spec)
        framed = [rows for group in self._groups() for rows in framer.rows(group)]
        self.rows: list[Row] = [row for rows in framed for row in rows]
        self.owners = np.repeat(np.arange(len(framed)), [len(rows) for rows in framed])
        self.counts = [sum(len(row.targets) for row in rows) for rows in framed]
        self.lengths = np.array([len(row.ids) for row in self.rows])
        self.notes: list[Tensor] = []
        if cut := [self.owners[index] for index, row in enumerate(self.rows) if row.cut]:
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

    def annotate(
        self, annotate: Callable[[Sequence[Example]], Sequence[Tensor]], tick: Callable[[int], None]
    ) -> None:
        for group in self._groups():
            self.notes += annotate(group)
            tick(len(self.notes))

    def batch(self, indices: Sequence[int]) -> Batch:
        rows, owners = [self.rows[index] for index in indices], self.owners[indices]
        real = np.arange(self.lengths[indices].max()) < self.lengths[indices, None]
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
            extras=extras,
        )

    def by_length(self, batch_tokens: int) -> Iterator[list[int]]:
        """Every row once, in groups that need little padding."""
        order, start = np.argsort(-self.lengths, kind="stable"), 0
        while start < len(order):
            size = max(batch_tokens // self.lengths[order[start]], 1)
            yield order[start : start + size].tolist()
            start += size

    def _groups(self) -> Iterator[Sequence[Example]]:
        return (self.examples[i : i + _GROUP] for i in range(0, len(self.examples), _GROUP))
