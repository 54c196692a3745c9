"""A decoding step on fixed memory, which the kernels replay once they have proven that they can.

The proof takes two steps, whose results are those of plain passes. The first shows that a pass
changes nothing but the state, and beside it a step is recorded on other tokens. The second is
replayed too, and has to give the same logits and state. Whatever fails leaves plain steps.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._inference.windows import generating
from lmloom._interfaces.batch import Layout, State, map_state, tensors_in
from lmloom._interfaces.network import Network
from lmloom._model.kernels import Kernels, kernels_for
from lmloom._model.proofs import Probe, Verdicts, agree, fingerprint, is_watched, tolerance
from lmloom._model.routing import Choices, dispatching_by

Replay = Callable[[], None]
Outputs = tuple[Tensor, ...]  # the logits and the hidden state of each token, row after row

_WORTH_A_GRAPH = 8  # steps


class Recording(NamedTuple):
    replay: Replay
    ids: Tensor
    choices: Choices


class DecodeStep:
    """Reads `width` tokens in each of its `rows`, and keeps `state` in the same memory."""

    def __init__(
        self,
        model: Network,
        state: State,
        rows: int,
        capacity: int,
        prompted: bool,
        verdicts: Verdicts,
        width: int = 1,
    ) -> None:
        self.state, self._model, self._capacity = state, model, capacity
        self._ids = torch.zeros(rows, width, dtype=torch.long, device=model.device)
        self._prefix = torch.zeros_like(self._ids[:, 0]) if prompted else None
        self._outputs: Outputs = ()
        self._kernels, self._verdicts = kernels_for(model.device), verdicts
        self._shape = type(self._kernels), rows, capacity, prompted, width
        self._may_record = type(self._kernels).capture is not Kernels.capture
        self._replay: Replay | None = None
        self._unproven: Recording | None = None

    def widened(self, width: int) -> "DecodeStep":
        """A step of more tokens on the same state, which has to be at its capacity by now."""
        sizes = len(self._ids), self._capacity, self._prefix is not None
        return DecodeStep(self._model, self.state, *sizes, self._verdicts, width)

    def take(self, ids: Tensor, to_come: int) -> Outputs:
        """Read the `ids` of each row. At most `to_come` steps follow."""
        self._ids.copy_(ids)
        if self._replay and not is_in_torch_dispatch_mode():
            self._replay()
        else:
            with generating(self._model):
                self._take_in_python(to_come)
        return tuple([output.clone() for output in self._outputs])

    def _take_in_python(self, to_come: int) -> None:
        model = self._model
        if not self._outputs and self._ids.shape[1] == 1:  # It brings the state to capacity.
            outputs, state = self._forward(self._ids.clone(), self.state)
            self._outputs = map_state(Tensor.clone, outputs)
            self.state = map_state(Tensor.contiguous, state)
        elif self._unproven and not is_watched(model) and not self._ids.equal(self._unproven.ids):
            self._prove(self._unproven)
        elif self._may_record and to_come >= _WORTH_A_GRAPH:
            self._may_record, verdict = False, self._verdicts.replays.get(self._shape)
            if verdict is False or is_watched(model):
                self._step_in_place()
            elif verdict:
                self._record()
            else:
                self._record_on_other_tokens()
        else:
            self._step_in_place()

    def _record(self) -> None:
        """Record this step, whose shape has been proven before."""
        before = map_state(Tensor.clone, self.state)
        try:
            self._replay = self._capture()
        except Exception:  # If the model is at fault, the plain pass raises too.
            self._write(*self._forward(self._ids, before))

    def _record_on_other_tokens(self) -> None:
        """Take the first step of the proof: a plain pass, and a recording on other tokens."""
        before = fingerprint(self._model)
        outputs, state = self._step_on_a_copy()
        if fingerprint(self._model) == before:  # A replay would leave out any other effect.
            ids, replay = (self._ids + 1) % self._model.tokenizer.size, None
            self._ids.copy_(ids)
            choices = Choices(tolerance(self._model))
            with Probe(self._model) as probe, choices, contextlib.suppress(Exception):
                replay = self._capture()
            if not probe.had_effects:
                if replay:
                    self._unproven = Recording(replay, ids, choices)
                else:
                    self._verdicts.replays[self._shape] = False
        self._write(outputs, state)

    def _capture(self) -> Replay | None:
        with dispatching_by(self._kernels.dispatch):
            return self._kernels.capture(self._step_in_place)

    def _prove(self, recording: Recording) -> None:
        """Take the second step of the proof, in which the replay must agree with a plain pass."""
        self._unproven, self._verdicts.replays[self._shape] = None, False
        ids, before, found = self._ids.clone(), map_state(Tensor.clone, self.state), None
        with contextlib.suppress(Exception):
            recording.replay()
            found = tensors_in(self._outputs, self.state)
        with recording.choices.follow():
            outputs, state = self._forward(ids, before)
        if found and agree(found, tensors_in(outputs, state), tolerance(self._model)):
            self._replay, self._verdicts.replays[self._shape] = recording.replay, True
        self._write(outputs, state)

    def _step_on_a_copy(self) -> tuple[Outputs, State]:
        return self._forward(self._ids.clone(), map_state(Tensor.clone, self.state))

    def _step_in_place(self) -> None:
        # The encoder may change the lists and dicts that it is given, and these have to last.
        outputs, state = self._forward(self._ids, map_state(lambda tensor: tensor, self.state))
        overwritten = {*map(_memory_of, tensors_in(self.state))}

        def apart(old: Tensor, new: Tensor) -> Tensor:
            """A new tensor may be a view of an old one that is about to be overwritten."""
            return new.clone() if new is not old and _memory_of(new) in overwritten else new

        self._write(outputs, map_state(apart, self.state, state))

    def _write(self, outputs: Outputs, state: State) -> None:
        self._outputs = self._outputs or map_state(torch.empty_like, outputs)
        pairs = zip(tensors_in(self._outputs, self.state), tensors_in(outputs, state), strict=True)
        for old, new in pairs:
            if new is not old:
                old.copy_(new)

    def _forward(self, ids: Tensor, state: State) -> tuple[Outputs, State]:
        layout = Layout(prefix=self._prefix, capacity=self._capacity)
        hidden, state = self._model.advance(ids, state, layout)
        hidden = hidden.flatten(0, 1)
        return (self._model.logits(hidden), hidden), state


def _memory_of(tensor: Tensor) -> int:
    """Where its storage begins. A recording must not take this for a look at its values."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr()
