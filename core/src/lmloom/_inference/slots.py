"""One batch for rows at any positions, if the encoder honours "capacity".

The state is allocated once, with a slot for each row. A row that finishes frees its slot, and one
that joins is copied into a free one. So step after step is the same work on the same memory, which
the kernels can capture as a graph.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._inference.context import generating
from lmloom._inference.rows import Pass, Row, by_source, indices
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.state import State, map_state, tensors_in
from lmloom._model.kernels import kernels_for
from lmloom._model.network import Network

_WORTH_A_GRAPH = 8  # steps
_WORTH_A_START = 128  # steps of one row
_SPARE = 256  # tokens of capacity, at least, if the rows may need them


class Slots:
    def __init__(self, model: Network, rows: Sequence[Row], size: int) -> None:
        longest = max(len(row.window) for row in rows)
        wanted = min(max(len(r.window) + r.room for r in rows), longest + max(longest, _SPARE))
        self.model, self.capacity = (
            model,
            min(math.ceil(wanted / 64) * 64, model.spec.model.context),
        )
        self.lengths = [0] * size  # A free slot takes steps too.

        def zeros(*tensors: Tensor) -> Tensor:
            sizes = zip(*(each.shape[1:] for each in tensors), strict=True)
            return tensors[0].new_zeros(size, *map(max, sizes))

        with generating(model):
            self.state: State = map_state(zeros, *(each.state for each in by_source(rows)))
            self._ids = torch.zeros(size, dtype=torch.long, device=model.device)
            self._prefix = None if rows[0].prefix is None else torch.zeros_like(self._ids)
        self._logits: Tensor | None = None
        self._replay: Callable[[], None] | None = None
        self._may_capture, self._wasted = not _is_watched(model), 0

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
        self._ids.copy_(indices(ids))
        if self._replay:
            self._replay()
        else:
            with generating(self.model):
                self._step_or_capture(max(row.room for row in rows))
        assert self._logits is not None
        done = Pass(self.state, self._logits.clone())
        self.lengths = [length + 1 for length in self.lengths]
        for slot, row in seated.items():
            row.settle(done, slot)

    def _step_or_capture(self, steps: int) -> None:
        if self._logits is None:  # The encoder brings the state to its capacity.
            self._logits, state = self._forward(self._ids.clone())
            self.state = map_state(Tensor.contiguous, state)
        elif self._may_capture and steps >= _WORTH_A_GRAPH:
            self._may_capture = False
            self._replay = kernels_for(self.model.device).capture(self._step_in_place)
        else:
            self._step_in_place()

    def _step_in_place(self) -> None:
        logits, state = self._forward(self._ids)
        pairs = zip(tensors_in(self.state), tensors_in(state), strict=True)
        # A new tensor may be a view of an old one that is about to be overwritten.
        changes = [(old, new.clone()) for old, new in pairs if new is not old]
        for old, new in (*changes, (self._logits, logits)):
            assert old is not None
            old.copy_(new)

    def _forward(self, ids: Tensor) -> tuple[Tensor, State]:
        layout = Layout(prefix=self._prefix, capacity=self.capacity)
        hidden, state = self.model.advance(ids[:, None], self.state, layout)
        return self.model.logits(hidden[:, -1]), state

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
    own, theirs = (each if each[1:] else each[0] for each in (rows, slots))  # One row is a view.
    for new, old in zip(tensors_in(source), tensors_in(target), strict=True):
        if new.shape[1:] != old.shape[1:]:
            old[theirs] = 0
        corner = [*map(slice, map(min, new.shape[1:], old.shape[1:]))]
        old[theirs, *corner] = new[own, *corner]


def _is_watched(model: nn.Module) -> bool:
    """A graph would hide its work from hooks and from a count of FLOPs, and outlive autocast."""
    module = nn.modules.module
    hooks = [module._global_forward_hooks, module._global_forward_pre_hooks]
    hooks += (each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    mixed = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return any(hooks) or mixed or is_in_torch_dispatch_mode()
