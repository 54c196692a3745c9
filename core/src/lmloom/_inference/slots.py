"""One batch for rows at any positions, if the encoder honours "capacity".

The state is allocated once, with a slot for each row. A row that finishes frees its slot, and one
that joins is copied into a free one. So step after step is the same work on the same memory, which
the kernels can capture as a graph.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lmloom._inference.context import generating
from lmloom._inference.proofs import Proofs
from lmloom._inference.replay import Step
from lmloom._inference.rows import Pass, Row, by_source, indices
from lmloom._interfaces.state import State, map_state, tensors_in
from lmloom._model.network import Network

_WORTH_A_START = 128  # steps of one row
_SPARE = 256  # tokens of capacity, at least, if the rows may need them


class Slots:
    def __init__(self, model: Network, rows: Sequence[Row], size: int, proofs: Proofs) -> None:
        longest = max(len(row.window) for row in rows)
        wanted = min(max(len(r.window) + r.room for r in rows), longest + max(longest, _SPARE))
        self.capacity = min(math.ceil(wanted / 64) * 64, model.spec.model.context)
        self.lengths = [0] * size  # A free slot takes steps too.

        def zeros(*tensors: Tensor) -> Tensor:
            sizes = zip(*(each.shape[1:] for each in tensors), strict=True)
            return tensors[0].new_zeros(size, *map(max, sizes))

        with generating(model):
            state = map_state(zeros, *(each.state for each in by_source(rows)))
            prompted = rows[0].prefix is not None
            self._step = Step(model, state, size, self.capacity, proofs, prompted=prompted)
        self._wasted = 0

    @property
    def state(self) -> State:
        return self._step.state

    def suits(self, rows: Sequence[Row]) -> bool:
        """Free slots cost work too, but are given up only once they have cost a new start."""
        size, longest = len(self.lengths), max(len(row.window) for row in rows)
        wasteful = self._wasted > _WORTH_A_START and 4 * len(rows) <= 3 * size
        return len(rows) <= size and longest <= self.capacity and not wasteful

    def step(self, rows: Sequence[Row]) -> None:
        """Read the one new token of each row."""
        seated = self._seat(rows)
        ids = [0] * len(self.lengths)
        for slot, row in seated.items():
            ids[slot] = row.window[-1]
        logits = self._step.take(ids, to_come=max(row.room for row in rows))
        done = Pass(self.state, logits)
        self.lengths = [length + 1 for length in self.lengths]
        for slot, row in seated.items():
            row.settle(done, slot)

    def _seat(self, rows: Sequence[Row]) -> dict[int, Row]:
        """A row stays in the slot of the one that it grew from, unless a sibling has taken it."""
        seated: dict[int, Row] = {}
        moving = [
            r for r in rows if r.state is not self.state or seated.setdefault(r.index, r) is not r
        ]
        free = [slot for slot in range(len(self.lengths)) if slot not in seated]
        for source, places in by_source(moving).items():
            _copy(
                source.state,
                [moving[i].index for i in places],
                self.state,
                [free[i] for i in places],
            )
        for slot, row in zip(free, moving, strict=False):
            seated[slot], self.lengths[slot] = row, row.encoded
        self._wasted = 0 if moving else self._wasted + len(free)
        for slot in free[len(moving) :]:
            if self.lengths[slot] >= self.capacity:
                map_state(lambda each, slot=slot: each[slot].zero_(), self.state)
                self.lengths[slot] = 0
        return seated


def _copy(source: State, rows: list[int], target: State, slots: list[int]) -> None:
    @functools.cache
    def places(device: torch.device) -> Sequence[Tensor | int]:
        """One row is a view."""
        return indices([rows, slots], device).unbind() if rows[1:] else (rows[0], slots[0])

    for new, old in zip(tensors_in(source), tensors_in(target), strict=True):
        own, theirs = places(old.device)
        if new.shape[1:] != old.shape[1:]:
            old[theirs] = old.new_zeros(())
        corner = [*map(slice, map(min, new.shape[1:], old.shape[1:]))]
        old[theirs, *corner] = new[own, *corner]
