"""The KV cache: it runs the model on the tokens that sequences have not read yet, in few passes.

A prompt is prefilled in one pass. After that, sequences at any positions share a `DecodeBatch` if
the encoder honours "capacity". Otherwise those at the same position share a pass, so no encoder
steps over padding. A model whose steps are found to differ from a whole pass gets a whole pass for
each sequence and token.
"""

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._inference.replay import DecodeStep
from lmloom._inference.windows import batch_tokens, generating, half_window
from lmloom._interfaces.batch import Layout, State, map_state, tensors_in
from lmloom._interfaces.network import Network
from lmloom._model.proofs import Probe, Stepping, Verdicts, agree, is_watched, tolerance
from lmloom._model.routing import Choices

_CPU = torch.device("cpu")
_SPARE_SLOTS = 12
_SPARE_TOKENS = 256  # of capacity, at least, if the sequences may need them
_WORTH_A_NEW_BATCH = 128  # steps of one free slot


@attrs.define(eq=False)
class Output:
    """The state and the last logits after one call of the model, with a row for each sequence."""

    state: State
    logits: Tensor
    is_shared: bool = False  # Others may start from it too, so a pass needs a copy of the state.

    @functools.cached_property
    def shapes(self) -> str:
        """The shapes of the state's rows. Outputs with equal ones can be stacked."""
        return repr(map_state(lambda tensor: (tensor.dtype, tensor.shape[1:]), self.state))  # type: ignore[arg-type, return-value]


@attrs.define(eq=False)
class TokenSequence:
    """A text that is being continued. `window` has its tokens, but for the first `skipped`.

    Row `row` of `output` has the state and the logits after the first `cached` of the window.
    `history` has the last of the skipped tokens, for an embedding that looks back at them.
    """

    window: list[int]
    prompt_length: int  # counted from the text's start
    room: int = 0  # tokens that it may yet grow by, or 0 for a prompt
    skipped: int = 0
    cached: int = 0
    output: Output | None = None
    row: int = 0
    history: Sequence[int] = ()

    def then(self, symbol: int, room: int) -> Self:
        """A new sequence with one more token, which is unread."""
        window, place = [*self.window, symbol], (self.skipped, self.cached, self.output, self.row)
        return type(self)(window, self.prompt_length, room, *place, self.history)

    @property
    def unread(self) -> int:
        return len(self.window) - self.cached

    @property
    def state(self) -> State:
        """The state of all the rows of its output."""
        return self.output and self.output.state

    @property
    def is_prompted(self) -> bool:
        """Whether it has a prompt. Running text, from BOS alone, has none, and so no prefix."""
        return self.prompt_length > 1

    @property
    def unread_prompt(self) -> int:
        return max(self.prompt_length - self.skipped - self.cached, 0)

    def slide(self, context: int, stride: int, history: int) -> None:
        """Move on a window that has outgrown the context. It then has to be read afresh."""
        moved = math.ceil((len(self.window) - context) / stride) * stride
        self.history = [*self.history, *self.window[:moved]][-history:] if history else ()
        self.window, self.skipped = self.window[moved:], self.skipped + moved
        self.cached, self.output = 0, None

    def follow(self, earlier: Self) -> None:
        """Take over the state of a sequence whose whole text this one starts with."""
        assert earlier.output
        earlier.output.is_shared = True
        self.window, self.skipped = self.window[earlier.skipped :], earlier.skipped
        self.cached, self.output, self.row = earlier.cached, earlier.output, earlier.row
        self.history = earlier.history

    def copy(self) -> Self:
        """A twin with a state of its own, which no later pass overwrites."""
        output = Output(*_gather([self], lambda output: (output.state, output.logits)))
        return attrs.evolve(self, output=output, row=0)

    def mark_read(self, output: Output, row: int) -> None:
        self.cached, self.output, self.row = len(self.window), output, row


class KVCache:
    """Runs a model on sequences. Without `stepping`, a probe finds which may share a step."""

    def __init__(self, model: Network, stepping: Stepping | None = None) -> None:
        self._model, self._recurrent = model, model.spec.encoder.recurrent
        self._context = model.spec.model.context
        self._prompts = weakref.WeakValueDictionary[tuple[int, ...], TokenSequence]()
        self._batches: dict[bool, DecodeBatch] = {}  # for prompted sequences, and for the others
        if stepping:
            self._verdicts = Verdicts(stepping=stepping)

    @functools.cached_property
    def _verdicts(self) -> Verdicts:
        verdicts = Verdicts.of(self._model)
        if verdicts.stepping is None and not is_watched(self._model):
            verdicts.stepping = _proven_stepping(self._model)
        return verdicts

    @functools.cached_property
    def _stepping(self) -> Stepping:
        return self._verdicts.stepping or _declared_steppings(self._model)[0]

    @functools.cached_property
    def can_resume(self) -> bool:
        """Whether several tokens, read at once after a state, get the logits of a whole pass."""
        verdicts, stepping = self._verdicts, self._stepping
        if stepping != "none" and verdicts.resumes is None and not is_watched(self._model):
            verdicts.resumes = _resumes(self._model, stepping)
        return stepping != "none" and verdicts.resumes is not False

    def start(self, prompt: list[int]) -> TokenSequence:
        """Make a prompt's sequence. Equal prompts that are in use share one, and are read once."""
        sequence = TokenSequence(prompt, 0 if self._recurrent else len(prompt))
        return self._prompts.setdefault(tuple(prompt), sequence)

    def logits(self, sequences: list[TokenSequence]) -> Tensor:
        """The logits of each sequence's next token. If any is unread, they are `read` first."""
        for sequence in sequences:
            if sequence.unread:
                self.read(sequences)
                break
        whole = _whole_output(sequences)
        logits: Tensor = whole.logits.clone() if whole else _gather(sequences, lambda x: x.logits)
        return logits

    def read(self, sequences: list[TokenSequence]) -> None:
        """Read the unread tokens of sequences. The state of any that is left out may be lost."""
        prefills = collections.defaultdict[Hashable, list[TokenSequence]](list)
        decodes, idle = collections.defaultdict[bool, list[TokenSequence]](list), []
        for sequence in dict.fromkeys(sequences):
            if len(sequence.window) > self._context and not self._recurrent:
                sequence.slide(self._context, half_window(self._model), self._model.spec.history)
            if not (unread := sequence.unread):
                idle.append(sequence)
            elif self._stepping == "none" or sequence.state is None:
                sequence.cached, sequence.output = 0, None
                prefills[sequence if self._stepping == "none" else _kind(sequence)].append(sequence)
            elif self._stepping == "capacity" and unread == 1:
                decodes[sequence.is_prompted].append(sequence)
            else:
                prefills[_kind(sequence)].append(sequence)
        with torch.set_grad_enabled(False):  # It costs a third of `no_grad`.
            for group in prefills.values():
                size = max(batch_tokens(self._model) // group[0].unread, 1)
                for start in range(0, len(group), size):
                    self._prefill(group[start : start + size])
            for group in decodes.values():
                self._batch_for(group, idle).step(group)
        if self._recurrent and (prefills or decodes) and self._stepping != "none":
            for sequence in sequences:  # The state sums up the tokens, so they are let go.
                sequence.skipped += sequence.cached
                sequence.window, sequence.cached = [], 0

    def _prefill(self, group: list[TokenSequence]) -> None:
        """Read sequences of one kind in a plain pass."""
        model, first = self._model, group[0]
        with generating(model):
            ids = indices([sequence.window[sequence.cached :] for sequence in group], model.device)
            prefix = state = capacity = history = None
            if first.is_prompted:
                prefix = indices([sequence.unread_prompt for sequence in group], ids.device)
            if first.output:
                whole = _whole_output(group)
                is_own = whole and not whole.is_shared
                state = first.state if is_own else _gather(group, lambda output: output.state)
                if self._stepping == "capacity":  # The state may have a decode batch's spare room.
                    capacity = len(first.window)
            elif longest := max(len(sequence.history) for sequence in group):
                padding = [model.tokenizer.bos] * longest
                history = indices([[*padding, *s.history][-longest:] for s in group], ids.device)
            layout = Layout(prefix=prefix, capacity=capacity, history=history)
            for chunk in ids.split(batch_tokens(model), 1) if self._recurrent else [ids]:
                hidden, state = model.advance(chunk, state, layout)
            output = Output(state, model.logits(hidden[:, -1]), is_shared=not first.room)
        for row, sequence in enumerate(group):
            sequence.mark_read(output, row)

    def _batch_for(self, group: list[TokenSequence], idle: list[TokenSequence]) -> "DecodeBatch":
        is_prompted, slots = group[0].is_prompted, len(group)
        batch = self._batches.get(is_prompted)
        if batch and batch.suits(group):
            batch.evict(idle)
            return batch
        if batch and slots == batch.slots + 1:  # Requests that join one by one may go on doing so.
            slots += min(2 * slots, _SPARE_SLOTS)
        self._batches[is_prompted] = DecodeBatch(self._model, group, slots, self._verdicts)
        return self._batches[is_prompted]


class DecodeBatch:
    """One state with a slot for each sequence, which may be at any position.

    A sequence that finishes frees its slot, and one that joins is copied into a free one. So step
    after step is the same work on the same memory, which the kernels can replay.
    """

    def __init__(
        self, model: Network, sequences: list[TokenSequence], slots: int, verdicts: Verdicts
    ) -> None:
        longest = max(len(sequence.window) for sequence in sequences)
        final = max(len(sequence.window) + sequence.room for sequence in sequences)
        wanted = min(final, longest + max(longest, _SPARE_TOKENS))
        self._capacity = min(math.ceil(wanted / 64) * 64, model.spec.model.context)
        self.slots, self._device = slots, model.device
        self._lengths = [0] * slots  # A free slot takes steps too.
        self._wasted = 0  # steps of free slots

        def zeros(*tensors: Tensor) -> Tensor:
            sizes = zip(*(tensor.shape[1:] for tensor in tensors), strict=True)
            return tensors[0].new_zeros(slots, *map(max, sizes))

        with generating(model):
            state = map_state(zeros, *(output.state for output in _by_output(sequences)))
            prompted = sequences[0].is_prompted
            self._step = DecodeStep(model, state, slots, self._capacity, prompted, verdicts)

    def suits(self, sequences: list[TokenSequence]) -> bool:
        """Whether the sequences fit, and free slots have not yet cost as much as a new batch."""
        longest = max([len(sequence.window) for sequence in sequences])
        is_wasteful = self._wasted > _WORTH_A_NEW_BATCH and 4 * len(sequences) <= 3 * self.slots
        return len(sequences) <= self.slots and longest <= self._capacity and not is_wasteful

    def evict(self, idle: list[TokenSequence]) -> None:
        """Copy out the state of the sequences that sit out a step, which would overwrite it."""
        if seated := [sequence for sequence in idle if sequence.state is self._step.state]:
            copy = Output(*_gather(seated, lambda output: (output.state, output.logits)))
            for row, sequence in enumerate(seated):
                sequence.mark_read(copy, row)

    def step(self, sequences: list[TokenSequence]) -> None:
        """Read the one new token of each sequence."""
        seated, ids = self._seat(sequences), [0] * self.slots
        for slot, sequence in seated.items():
            ids[slot] = sequence.window[-1]
        to_come = max([sequence.room for sequence in sequences])
        logits = self._step.take(indices(ids, self._device), to_come)
        output = Output(self._step.state, logits)
        self._lengths = [length + 1 for length in self._lengths]
        for slot, sequence in seated.items():
            sequence.mark_read(output, slot)

    def _seat(self, sequences: list[TokenSequence]) -> dict[int, TokenSequence]:
        """Give each sequence a slot: that of the one it grew from, unless a sibling has it."""
        state, seated, joining = self._step.state, dict[int, TokenSequence](), []
        for sequence in sequences:
            if sequence.state is state and sequence.row not in seated:
                seated[sequence.row] = sequence
            else:
                joining.append(sequence)
        free = [slot for slot in range(self.slots) if slot not in seated]
        for output, places in _by_output(joining).items():
            _copy(output.state, [joining[i].row for i in places], state, [free[i] for i in places])
        for slot, sequence in zip(free, joining, strict=False):
            seated[slot], self._lengths[slot] = sequence, sequence.cached
        self._wasted = 0 if joining else self._wasted + len(free)
        for slot in free[len(joining) :]:
            if self._lengths[slot] >= self._capacity:  # It would run past the last position.
                self._lengths[slot] = 0
                for tensor in tensors_in(state):
                    tensor[slot].zero_()
        return seated


def _declared_steppings(model: Network) -> list[Stepping]:
    """The ways of stepping that its encoder allows, from the fastest."""
    return ["capacity", "state"] if "capacity" in model.spec.encoder.honours else ["state"]


def _proven_stepping(model: Network) -> Stepping:
    """The fastest way that gives a short text, beside another, the logits that it has alone."""
    size, declared = model.tokenizer.size, _declared_steppings(model)
    other, text = ([(seed * place) % size for place in range(1, 7)] for seed in (101, 37))

    def last_logits(stepping: Stepping, *prompts: list[int], steps: int = 0) -> Tensor:
        cache, sequences = KVCache(model, stepping), [TokenSequence(ids, 0) for ids in prompts]
        for symbol in text[2 : 2 + steps]:
            cache.read(sequences)
            sequences = [sequence.then(symbol, room=1) for sequence in sequences]
        return cache.logits(sequences)[-1]

    if model.spec.model.context < len(text):
        return declared[0]
    within = tolerance(model)
    with generating(model), Probe(model), Choices(within) as choices:
        alone = last_logits("none", text[:4])
        choices.follow()
        for stepping in declared:
            beside = other[:4] if stepping == "capacity" else other[:2]
            with contextlib.suppress(Exception):  # If a whole pass fails too, that one will raise.
                if agree([last_logits(stepping, beside, text[:2], steps=2)], [alone], within):
                    return stepping
        # One that draws random numbers, or learns as it reads, has no one right answer.
        repeats = agree([last_logits("none", text[:4])], [alone], within)
    return "none" if repeats else declared[0]


def _resumes(model: Network, stepping: Stepping) -> bool:
    text = [(37 * place) % model.tokenizer.size for place in range(1, 7)]
    cache, within = KVCache(model, stepping), tolerance(model)
    head, rest, whole = (TokenSequence(ids, 0) for ids in (text[:2], text, text))
    with generating(model), Probe(model), Choices(within) as choices:
        alone = cache.logits([whole])
        choices.follow()
        with contextlib.suppress(Exception):
            cache.read([head])
            cache.read([stepped := head.then(text[2], room=1)])
            rest.follow(stepped.copy())
            return rest.state is not None and agree([cache.logits([rest])], [alone], within)
    return False


def _kind(sequence: TokenSequence) -> Hashable:
    """A key that is equal for sequences that can share a plain pass."""
    output = sequence.output
    position = output and (sequence.skipped, sequence.cached, output.shapes)
    return position, sequence.unread, sequence.is_prompted


def _whole_output(sequences: list[TokenSequence]) -> Output | None:
    """The output whose rows are just these sequences, in this order. It needs no gathering."""
    output = sequences[0].output
    for row, sequence in enumerate(sequences):
        if sequence.output is not output or sequence.row != row:
            return None
    return output if output and output.logits.shape[0] == len(sequences) else None


def _by_output(sequences: list[TokenSequence]) -> dict[Output, list[int]]:
    """For each of their outputs, the places in `sequences` of those that it holds."""
    places: dict[Output, list[int]] = {}
    for place, sequence in enumerate(sequences):
        assert sequence.output
        places.setdefault(sequence.output, []).append(place)
    return places


def _gather(sequences: list[TokenSequence], part: Callable[[Output], State]) -> State:
    """A copy of their rows of one `part` of their outputs, stacked in their order."""
    outputs = _by_output(sequences)
    device = next(iter(outputs)).logits.device
    picks = [indices([sequences[i].row for i in places], device) for places in outputs.values()]
    joined = [i for places in outputs.values() for i in places]
    order = indices(joined, device).argsort() if len(picks) > 1 else None

    def join(*tensors: Tensor) -> Tensor:
        parts = [x[pick.to(x.device)] for x, pick in zip(tensors, picks, strict=True)]
        return parts[0] if order is None else torch.cat(parts)[order.to(parts[0].device)]

    return map_state(join, *map(part, outputs))


def _copy(source: State, rows: list[int], target: State, slots: list[int]) -> None:
    """Copy rows of one state into slots of another, padded with zeros or cut on every axis."""

    @functools.cache
    def places(device: torch.device) -> tuple[Tensor | int, ...]:
        if len(rows) == 1:  # Indexing by a number gives a view, which is faster.
            return rows[0], slots[0]
        return indices([rows, slots], device).unbind()

    for new, old in zip(tensors_in(source), tensors_in(target), strict=True):
        origin, destination = places(old.device)
        if new.shape[1:] != old.shape[1:]:
            old[destination] = old.new_zeros(())
        corner = [*map(slice, map(min, new.shape[1:], old.shape[1:]))]
        old[destination, *corner] = new[origin, *corner]


def indices(values: list[int] | list[list[int]], device: torch.device) -> Tensor:
    """Send integers to a device. `torch.tensor` is slower, and waits for a GPU."""
    on_host = torch.from_numpy(np.array(values, np.int64))
    return on_host if device == _CPU else on_host.to(device, non_blocking=device.type == "cuda")
