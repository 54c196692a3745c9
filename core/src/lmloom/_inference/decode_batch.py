"""Sequences at any positions that take their steps together, in memory that stays where it is."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from lmloom._inference.replay import DecodeStep
from lmloom._inference.sequences import (
    Ahead,
    Output,
    TokenSequence,
    by_output,
    copied,
    copy_rows,
    indices,
)
from lmloom._inference.windows import generating
from lmloom._interfaces.batch import map_state, tensors_in
from lmloom._interfaces.network import Network
from lmloom._model.proofs import Verdicts

_SPARE_TOKENS = 256  # of capacity, at least, if the sequences may need them
_WORTH_A_NEW_BATCH = 128  # steps of one free slot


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
            state = map_state(zeros, *(output.state for output in by_output(sequences)))
            prompted = sequences[0].is_prompted
            self._step = DecodeStep(model, state, slots, self._capacity, prompted, verdicts)
        self._model, self._has_stepped = model, False
        self._wide: dict[int, DecodeStep] = {}  # by the length of the drafts

    def suits(self, sequences: list[TokenSequence]) -> bool:
        """Whether the sequences fit, and free slots have not yet cost as much as a new batch."""
        longest = max([len(sequence.window) for sequence in sequences])
        is_wasteful = self._wasted > _WORTH_A_NEW_BATCH and 4 * len(sequences) <= 3 * self.slots
        return len(sequences) <= self.slots and longest <= self._capacity and not is_wasteful

    def room(self, sequences: list[TokenSequence]) -> int:
        """The longest drafts that a step has room for. The first brings the state to capacity."""
        longest = max([len(sequence.window) for sequence in sequences])
        return self._capacity - longest if self._has_stepped else 0

    @property
    def rewinds(self) -> bool:
        return self._model.position_in(self._step.state) is not None

    def evict(self, idle: list[TokenSequence]) -> None:
        """Copy out the state of the sequences that sit out a step, which would overwrite it."""
        if seated := [sequence for sequence in idle if sequence.state is self._step.state]:
            copy = copied(seated)
            for row, sequence in enumerate(seated):
                sequence.output, sequence.row = copy, row

    def step(self, sequences: list[TokenSequence]) -> None:
        """Read the one new token of each sequence."""
        seated, ids = self._seat(sequences, 1), [[0]] * self.slots
        for slot, sequence in seated.items():
            ids[slot] = sequence.window[-1:]
        to_come = max([sequence.room for sequence in sequences])
        logits, hidden = self._step.take(indices(ids, self._device), to_come)
        output, self._has_stepped = Output(self._step.state, logits, hidden), True
        for slot, sequence in seated.items():
            sequence.mark_read(output, slot)

    def check(self, drafts: Mapping[TokenSequence, Sequence[int]]) -> None:
        """Read the one new token of each sequence, and its draft. All drafts are of one length.

        A state that does not rewind is copied first, and a sequence that leaves its draft goes on
        from that copy.
        """
        sequences, count, rewinds = [*drafts], len(next(iter(drafts.values()))), self.rewinds
        if not rewinds:
            self.evict(sequences)
        seated, ids = self._seat(sequences, 1 + count), [[0] * (1 + count)] * self.slots
        for slot, sequence in seated.items():
            ids[slot] = [sequence.window[-1], *drafts[sequence]]
        if count not in self._wide:
            self._wide[count] = self._step.widened(1 + count)
        to_come = max([sequence.room for sequence in sequences]) // 4
        found = self._wide[count].take(indices(ids, self._device), to_come)
        logits, hidden = (rows.unflatten(0, (self.slots, -1)) for rows in found)
        output = Output(self._step.state, logits[:, -1], hidden[:, -1])
        for slot, sequence in seated.items():
            own = drafts[sequence], logits[slot], hidden[slot]
            sequence.ahead = Ahead(*own, output, slot, rewinds)
            if rewinds:
                sequence.output, sequence.row, sequence.overshot = output, slot, True

    def _seat(self, sequences: list[TokenSequence], tokens: int) -> dict[int, TokenSequence]:
        """Give each a slot for a step: that of the one it grew from, unless a sibling has it."""
        state, seated, joining = self._step.state, dict[int, TokenSequence](), []
        for sequence in sequences:
            if sequence.state is state and sequence.row not in seated:
                seated[sequence.row] = sequence
            else:
                joining.append(sequence)
        free = [slot for slot in range(self.slots) if slot not in seated]
        for output, places in by_output(joining).items():
            rows, slots = [joining[i].row for i in places], [free[i] for i in places]
            copy_rows(output.state, rows, state, slots)
        seated |= zip(free, joining, strict=False)
        self._wasted = 0 if joining else self._wasted + len(free)
        for slot in range(self.slots):
            if slot in seated:
                self._lengths[slot] = seated[slot].cached
            elif self._lengths[slot] + tokens > self._capacity:  # It would run past the end.
                self._lengths[slot] = 0
                for tensor in tensors_in(state):
                    tensor[slot].zero_()
            self._lengths[slot] += tokens
        return seated
