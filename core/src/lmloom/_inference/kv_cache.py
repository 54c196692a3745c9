"""Runs the model on the tokens that some rows have not read yet, in as few passes as it can.

A prompt is read in one pass. After that, rows at any positions share one batch if the encoder
honours "capacity". Otherwise those at the same position do, so no encoder steps over padding.
"""

import collections
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from lmloom._inference.context import batch_tokens, generating, half_window
from lmloom._inference.rows import Pass, Row, by_source, indices
from lmloom._inference.slots import Slots
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.state import State, map_state
from lmloom._model.network import Network

_SPARE = 12  # slots


def any_positions(model: Network) -> bool:
    return "capacity" in model.spec.encoder.honours


class KVCache:
    def __init__(self, model: Network) -> None:
        self.model, self._recurrent = model, model.spec.encoder.recurrent
        self._any_positions = any_positions(model)
        self._slots: dict[bool, Slots] = {}  # for rows with a prompt, and for those without

    def logits(self, rows: Sequence[Row]) -> Tensor:
        """Those of the next token of each."""
        self.read(rows)
        logits: Tensor = (
            source.logits.clone() if (source := _whole_of(rows)) else _gathered(rows, "logits")
        )
        return logits

    def read(self, rows: Sequence[Row]) -> None:
        """`rows` are all that are still wanted. The state of any other may be overwritten.

        Gradients have to be off.
        """
        alike: dict[Hashable, list[Row]] = collections.defaultdict(list)
        stepping, idle = collections.defaultdict(list), []
        for row in dict.fromkeys(rows):
            if not self._recurrent:
                row.slide(self.model.spec.model.context, half_window(self.model))
            if not row.unread:
                idle.append(row)
            elif row.state is None:
                row.encoded = 0
                alike[row.unread, row.prefix is None].append(row)
            elif self._any_positions and row.unread == 1:
                stepping[row.prefix is None].append(row)
            else:
                alike[_kind(row)].append(row)
        for group in alike.values():
            size = max(batch_tokens(self.model) // group[0].unread, 1)
            for start in range(0, len(group), size):
                self._pass(group[start : start + size])
        for key, group in stepping.items():
            self._slots_for(key, group, idle).step(group)
        if self._recurrent:
            for row in rows:
                row.window, row.skipped, row.encoded = [], row.skipped + row.encoded, 0

    def _slots_for(self, key: bool, rows: list[Row], idle: list[Row]) -> Slots:
        slots = self._slots.get(key)
        if slots and slots.suits(rows):
            if leaving := [row for row in idle if row.state is slots.state]:
                copy = Pass(_gathered(leaving, "state"), _gathered(leaving, "logits"))
                for index, row in enumerate(leaving):
                    row.settle(copy, index)
            return slots
        # Rows that join one by one may well go on doing so.
        growing = slots and len(rows) == len(slots.lengths) + 1
        self._slots[key] = Slots(
            self.model, rows, len(rows) + (min(2 * len(rows), _SPARE) if growing else 0)
        )
        return self._slots[key]

    def _pass(self, rows: list[Row]) -> None:
        model, first = self.model, rows[0]
        with generating(model):
            ids = torch.tensor([row.window[row.encoded :] for row in rows], device=model.device)
            prefix = None if first.prefix is None else ids.new_tensor([row.prefix for row in rows])
            state = None if first.state is None else _state_of(rows)
            spare = state is not None and self._any_positions  # It may come from the slots.
            layout = Layout(prefix=prefix, capacity=len(first.window) if spare else None)
            for chunk in ids.split(batch_tokens(model), 1) if self._recurrent else [ids]:
                hidden, state = model.advance(chunk, state, layout)
            done = Pass(state, model.logits(hidden[:, -1]), kept=not first.room)
        for index, row in enumerate(rows):
            row.settle(done, index)


def _kind(row: Row) -> Hashable:
    """Rows of one kind can share a pass."""
    assert row.source
    return row.skipped, row.encoded, row.unread, row.prefix is None, row.source.outline


def _state_of(rows: list[Row]) -> State:
    """No copy is made while a batch stays as it is."""
    source = _whole_of(rows)
    return source.state if source and not source.kept else _gathered(rows, "state")


def _whole_of(rows: Sequence[Row]) -> Pass | None:
    """The pass that had just these rows, in this order."""
    source = rows[0].source
    same = all(row.source is source and row.index == i for i, row in enumerate(rows))
    return source if same and source and source.logits.shape[0] == len(rows) else None


def _gathered(rows: Sequence[Row], field: str) -> State:
    """A copy of their "state" or their "logits"."""
    sources = by_source(rows)
    picks = [indices([rows[i].index for i in places]) for places in sources.values()]
    order = indices([i for each in sources.values() for i in each]).argsort() if picks[1:] else None

    def join(*tensors: Tensor) -> Tensor:
        parts = [tensor[pick] for tensor, pick in zip(tensors, picks, strict=True)]
        return parts[0] if order is None else torch.cat(parts)[order]

    return map_state(join, *(getattr(source, field) for source in sources))
