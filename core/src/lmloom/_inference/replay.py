"""One step on fixed memory, which the kernels replay once they have proven that they can.

The proof takes two steps, whose results are those of plain passes. The first shows that a pass
changes nothing but the state, and beside it a step is recorded on other tokens. The second is
replayed too, and has to give the same logits and state. Whatever fails leaves plain steps.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._inference.context import generating
from lmloom._inference.proofs import Proofs, is_watched
from lmloom._inference.rows import indices
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.kernels import Kernels
from lmloom._interfaces.state import State, map_state, tensors_in
from lmloom._model.kernels import kernels_for
from lmloom._model.network import Network
from lmloom._model.probing import agree, contents, tolerance, undisturbed

Replay = Callable[[], None]

_WORTH_A_GRAPH = 8  # steps


class Step:
    def __init__(
        self,
        model: Network,
        state: State,
        rows: int,
        capacity: int,
        proofs: Proofs,
        *,
        prompted: bool,
    ) -> None:
        self.state, self._model, self._capacity = state, model, capacity
        self._ids = torch.zeros(rows, dtype=torch.long, device=model.device)
        self._prefix = torch.zeros_like(self._ids) if prompted else None
        self._logits = torch.empty(0)
        self._kernels = kernels_for(model.device)
        self._verdicts = proofs.replays
        self._shape = type(self._kernels), rows, capacity, prompted
        self._may_record = type(self._kernels).capture is not Kernels.capture
        self._replay: Replay | None = None
        self._unproven: Replay | None = None
        self._recorded_ids: list[int] = []

    def take(self, ids: list[int], to_come: int) -> Tensor:
        """Read a token in each row, and return the logits. At most `to_come` steps follow."""
        self._read(ids)
        if self._replay and not is_in_torch_dispatch_mode():
            self._replay()
        else:
            with generating(self._model):
                self._take_slowly(ids, to_come)
        return self._logits.clone()

    def _take_slowly(self, ids: list[int], to_come: int) -> None:
        if not self._logits.numel():  # The encoder brings the state to its capacity.
            logits, state = self._forward(self._ids.clone(), self.state)
            self._logits, self.state = logits, map_state(Tensor.contiguous, state)
        elif self._unproven and ids != self._recorded_ids and not is_watched(self._model):
            self._compare(self._unproven)
        elif self._may_record and to_come >= _WORTH_A_GRAPH:
            self._may_record, verdict = False, self._verdicts.get(self._shape)
            if verdict is False or is_watched(self._model):
                self._in_place()
            elif verdict:
                self._record()
            else:
                self._record_unproven(ids)
        else:
            self._in_place()

    def _record(self) -> None:
        before = map_state(Tensor.clone, self.state)
        try:
            self._replay = self._kernels.capture(self._in_place)
        except Exception:  # If the model is at fault, the plain pass raises too.
            self._write(*self._forward(self._ids, before))

    def _record_unproven(self, ids: list[int]) -> None:
        before = contents(self._model)
        logits, state = self._on_a_copy()
        if contents(self._model) == before:  # A replay would leave out whatever else a pass does.
            self._recorded_ids = [(each + 1) % self._model.tokenizer.size for each in ids]
            self._read(self._recorded_ids)
            with undisturbed(self._model) as disturbance, contextlib.suppress(Exception):
                self._unproven = self._kernels.capture(self._in_place)
            if disturbance.happened:
                self._unproven = None
            elif not self._unproven:
                self._verdicts[self._shape] = False
        self._write(logits, state)

    def _compare(self, replay: Replay) -> None:
        self._unproven, self._verdicts[self._shape] = None, False
        logits, state = self._on_a_copy()
        with contextlib.suppress(Exception):
            replay()
            found, wanted = tensors_in(self._logits, self.state), tensors_in(logits, state)
            if agree(found, wanted, tolerance(self._model)):
                self._replay, self._verdicts[self._shape] = replay, True
        self._write(logits, state)

    def _read(self, ids: list[int]) -> None:
        self._ids.copy_(indices(ids, self._ids.device))

    def _on_a_copy(self) -> tuple[Tensor, State]:
        return self._forward(self._ids.clone(), map_state(Tensor.clone, self.state))

    def _in_place(self) -> None:
        # The encoder may change the lists and dicts that it is given, and these have to last.
        logits, state = self._forward(self._ids, map_state(lambda tensor: tensor, self.state))
        # A new tensor may be a view of an old one that is about to be overwritten.
        apart = map_state(lambda old, new: new if new is old else new.clone(), self.state, state)
        self._write(logits, apart)

    def _write(self, logits: Tensor, state: State) -> None:
        pairs = zip(tensors_in(self._logits, self.state), tensors_in(logits, state), strict=True)
        for old, new in pairs:
            if new is not old:
                old.copy_(new)

    def _forward(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        layout = Layout(prefix=self._prefix, capacity=self._capacity)
        hidden, state = self._model.advance(ids[:, None], state, layout)
        return self._model.logits(hidden[:, -1]), state
