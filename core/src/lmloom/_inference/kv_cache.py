"""Runs the model on the tokens that some rows have not read yet, in as few passes as it can.

A prompt is read in one pass. After that, rows at any positions share one batch if the encoder
honours "capacity". Otherwise those at the same position do, so no encoder steps over padding.
A model whose steps are found to differ from a whole pass gets a whole pass for each row and token.
"""

import collections
import contextlib
import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from lmloom._inference.context import batch_tokens, generating, half_window
from lmloom._inference.proofs import Proofs, Stepping, is_watched, proofs_of
from lmloom._inference.rows import Pass, Row, by_source, indices
from lmloom._inference.slots import Slots
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.state import State, map_state
from lmloom._model.network import Network
from lmloom._model.probing import agree, tolerance, undisturbed

_SPARE = 12  # slots


def any_positions(model: Network) -> bool:
    return "capacity" in model.spec.encoder.honours


class KVCache:
    def __init__(self, model: Network, stepping: Stepping | None = None) -> None:
        """Unless `stepping` says how rows may share their passes, a probe finds that out."""
        self.model, self._recurrent = model, model.spec.encoder.recurrent
        if stepping:
            self._proofs = Proofs(stepping=stepping)
        self._slots: dict[bool, Slots] = {}  # for rows with a prompt, and for those without

    @functools.cached_property
    def _proofs(self) -> Proofs:
        proofs = proofs_of(self.model)
        if proofs.stepping is None and not is_watched(self.model):
            proofs.stepping = _proven_stepping(self.model)
        return proofs

    @functools.cached_property
    def _stepping(self) -> Stepping:
        return self._proofs.stepping or _declared(self.model)[0]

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
            elif self._stepping == "none":
                row.encoded, row.source = 0, None
                alike[row].append(row)
            elif row.state is None:
                row.encoded = 0
                alike[row.unread, row.prefix is None].append(row)
            elif self._stepping == "capacity" and row.unread == 1:
                stepping[row.prefix is None].append(row)
            else:
                alike[_kind(row)].append(row)
        for group in alike.values():
            size = max(batch_tokens(self.model) // group[0].unread, 1)
            for start in range(0, len(group), size):
                self._pass(group[start : start + size])
        for key, group in stepping.items():
            self._slots_for(key, group, idle).step(group)
        if self._recurrent and (alike or stepping) and self._stepping != "none":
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
        size = len(rows) + (min(2 * len(rows), _SPARE) if growing else 0)
        self._slots[key] = Slots(self.model, rows, size, self._proofs)
        return self._slots[key]

    def _pass(self, rows: list[Row]) -> None:
        model, first = self.model, rows[0]
        with generating(model):
            ids = indices([row.window[row.encoded :] for row in rows], model.device)
            prefixes = [row.prefix for row in rows if row.prefix is not None]
            prefix = indices(prefixes, ids.device) if prefixes else None
            state = None if first.state is None else _state_of(rows)
            spare = state is not None and self._stepping == "capacity"  # It may be the slots'.
            layout = Layout(prefix=prefix, capacity=len(first.window) if spare else None)
            for chunk in ids.split(batch_tokens(model), 1) if self._recurrent else [ids]:
                hidden, state = model.advance(chunk, state, layout)
            done = Pass(state, model.logits(hidden[:, -1]), kept=not first.room)
        for index, row in enumerate(rows):
            row.settle(done, index)


def _declared(model: Network) -> list[Stepping]:
    """The ways of stepping that its encoder allows, from the fastest."""
    return ["capacity", "state"] if any_positions(model) else ["state"]


def _proven_stepping(model: Network) -> Stepping:
    """The fastest way that gives a short text, beside another, the logits that it has alone."""
    size = model.tokenizer.size
    other, text = ([(seed * place) % size for place in range(1, 7)] for seed in (101, 37))

    def last_logits(stepping: Stepping, *prompts: list[int], steps: int = 0) -> Tensor:
        cache, rows = KVCache(model, stepping), [Row(each, prompt=0) for each in prompts]
        for symbol in text[2 : 2 + steps]:
            cache.read(rows)
            rows = [row.then(symbol, room=1) for row in rows]
        return cache.logits(rows)[-1]

    if model.spec.model.context < len(text):
        return _declared(model)[0]
    with generating(model), undisturbed(model):
        alone, within = last_logits("none", text[:4]), tolerance(model)
        for stepping in _declared(model):
            beside = other[:4] if stepping == "capacity" else other[:2]
            with contextlib.suppress(Exception):  # If a whole pass fails too, that one will raise.
                if agree([last_logits(stepping, beside, text[:2], steps=2)], [alone], within):
                    return stepping
        # One that draws random numbers, or learns as it reads, has no one right answer.
        repeats = agree([last_logits("none", text[:4])], [alone], within)
    return "none" if repeats else _declared(model)[0]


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
    device = next(iter(sources)).logits.device
    picks = [indices([rows[i].index for i in places], device) for places in sources.values()]
    joined = [i for places in sources.values() for i in places]
    order = indices(joined, device).argsort() if picks[1:] else None

    def join(*tensors: Tensor) -> Tensor:
        parts = [x[pick.to(x.device)] for x, pick in zip(tensors, picks, strict=True)]
        return parts[0] if order is None else torch.cat(parts)[order.to(parts[0].device)]

    return map_state(join, *(getattr(source, field) for source in sources))
