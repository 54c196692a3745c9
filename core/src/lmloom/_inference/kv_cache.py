"""The KV cache: it runs the model on the tokens that sequences have not read yet, in few passes.

A prompt is prefilled in one pass, with others if it can. After that, sequences at any positions
share a `DecodeBatch` if the encoder honours "capacity". Otherwise those at the same position share
a pass, so no encoder steps over padding. A model whose steps are found to differ from a whole pass
gets a whole pass for each sequence and token.

A step can read a draft after each sequence too. A sequence that then follows its draft needs no
pass, and one that leaves it has the rest taken back.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from lmloom._inference import cache_proofs
from lmloom._inference.decode_batch import DecodeBatch
from lmloom._inference.sequences import (
    Ahead,
    Output,
    TokenSequence,
    copied,
    gather,
    indices,
    whole_output,
)
from lmloom._inference.windows import batch_tokens, generating, half_window
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.encoder import Encoder
from lmloom._interfaces.network import Network
from lmloom._model.proofs import Stepping, Verdicts, is_watched

_SPARE_SLOTS = 12
_PACKED = 512  # tokens of a row, whose attention costs their square

Draft = Callable[[list[TokenSequence], int, bool], Mapping[TokenSequence, Sequence[int]]]
"""Given the sequences of a pass, the most tokens that fit and whether the state rewinds, it gives
each a draft of one length, or gives nothing."""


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
            verdicts.stepping = cache_proofs.fastest_stepping(self._model, KVCache)
        return verdicts

    @functools.cached_property
    def _stepping(self) -> Stepping:
        return self._verdicts.stepping or cache_proofs.declared_steppings(self._model)[0]

    @functools.cached_property
    def can_resume(self) -> bool:
        """Whether several tokens, read at once after a state, get the logits of a whole pass."""
        verdicts, stepping = self._verdicts, self._stepping
        if stepping != "none" and verdicts.resumes is None and not is_watched(self._model):
            verdicts.resumes = cache_proofs.resumes(self._model, self._twin())
        return stepping != "none" and verdicts.resumes is not False

    @functools.cached_property
    def can_check(self) -> bool:
        """Whether a pass over drafts, and the steps after it, get the logits of whole passes."""
        verdicts = self._verdicts
        if self.can_resume and verdicts.checks is None and not is_watched(self._model):
            verdicts.checks = cache_proofs.checks(self._model, self._twin(), self._stepping)
        return self.can_resume and bool(verdicts.checks)

    @functools.cached_property
    def _can_pack(self) -> bool:
        """Whether prompts that share a row get the logits and the states that they get alone."""
        spec, verdicts = self._model.spec, self._verdicts
        splits = type(spec.encoder).states_in is not Encoder.states_in
        suits = "documents" in spec.encoder.honours and spec.encoder.direction == "causal"
        if not (splits and suits) or spec.model.embedding.look_back or self._stepping != "capacity":
            return False
        if verdicts.packs is None and not is_watched(self._model):
            verdicts.packs = cache_proofs.packs(self._model, self._twin())
        return bool(verdicts.packs)

    def _twin(self) -> "KVCache":
        return KVCache(self._model, self._stepping)

    def start(self, prompt: list[int]) -> TokenSequence:
        """Make a prompt's sequence. Equal prompts that are in use share one, and are read once."""
        sequence = TokenSequence(prompt, 0 if self._recurrent else len(prompt))
        return self._prompts.setdefault(tuple(prompt), sequence)

    def copy(self, sequence: TokenSequence) -> TokenSequence:
        """A twin with a state of its own, which no later pass overwrites."""
        self._settle(sequence)
        return attrs.evolve(sequence, output=copied([sequence]), row=0)

    def _settle(self, sequence: TokenSequence) -> None:
        """Drop the rest of its draft, and have its state stand where it has `cached`."""
        sequence.ahead = None
        if sequence.overshot:
            position = self._model.position_in(sequence.state)
            assert position is not None
            position[sequence.row], sequence.overshot = sequence.cached, False

    def logits(self, sequences: list[TokenSequence]) -> Tensor:
        """The logits of each sequence's next token. If any is not known, they are `read` first."""
        for sequence in sequences:
            if not sequence.is_ready:
                self.read(sequences)
                break
        if any(sequence.ahead for sequence in sequences):
            return torch.stack([sequence.last[0] for sequence in sequences])
        whole = whole_output(sequences)
        logits: Tensor = whole.logits.clone() if whole else gather(sequences, lambda x: x.logits)
        return logits

    def read(self, sequences: list[TokenSequence], draft: Draft | None = None) -> None:
        """Read the unread tokens of sequences. The state of any that is left out may be lost."""
        prefills = collections.defaultdict[Hashable, list[TokenSequence]](list)
        decodes, idle = collections.defaultdict[bool, list[TokenSequence]](list), []
        for sequence in dict.fromkeys(sequences):
            if len(sequence.window) > self._context and not self._recurrent:
                sequence.slide(self._context, half_window(self._model), self._model.spec.history)
            self._settle(sequence)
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
            for group in self._left_after_packing([*prefills.values()]):
                if draft and len(sequences) == 1 and self._stepping == "state":
                    self._prefill(group, self._lone_draft(group[0], draft))
                    continue
                size = max(batch_tokens(self._model) // group[0].unread, 1)
                for start in range(0, len(group), size):
                    self._prefill(group[start : start + size])
            for group in decodes.values():
                batch = self._batch_for(group, idle)
                if drafts := draft and draft(group, batch.room(group), batch.rewinds):
                    batch.check(drafts)
                else:
                    batch.step(group)
        if self._recurrent and (prefills or decodes) and self._stepping != "none":
            for sequence in dict.fromkeys(sequences):  # The state sums them up, so they are let go.
                sequence.skipped += sequence.cached
                sequence.window, sequence.cached = sequence.window[sequence.cached :], 0

    def _left_after_packing(self, groups: list[list[TokenSequence]]) -> list[list[TokenSequence]]:
        """Read the small groups of new prompts end to end in few rows, and return the others."""
        if len(groups) < 2:
            return groups
        spec = self._model.spec
        room = min(batch_tokens(self._model), _PACKED)
        room = room if spec.encoder.extrapolates else min(room, self._context)
        fresh = (group for group in groups if not group[0].output and group[0].is_prompted)
        small = [group for group in fresh if 2 * len(group) * group[0].unread <= room]
        if len(small) < 2 or not self._can_pack:
            return groups
        rows, left = list[list[TokenSequence]](), 0
        for sequence in itertools.chain(*small):
            if sequence.unread > left:
                rows, left = [*rows, []], room
            rows[-1].append(sequence)
            left -= sequence.unread
        for row in rows:
            self.prefill_packed(row)
        return [group for group in groups if group[0].unread]

    def prefill_packed(self, row: list[TokenSequence]) -> None:
        """Read new prompts as the documents of one row."""
        model, lengths = self._model, [len(sequence.window) for sequence in row]
        tokens = [[symbol, n, s.unread_prompt] for n, s in enumerate(row) for symbol in s.window]
        with generating(model):
            ids, documents, prefix = indices(tokens, model.device).T.contiguous().split(1)
            hidden, state = model.advance(ids, None, Layout(documents=documents, prefix=prefix))
            hidden = hidden[0, indices([*itertools.accumulate(lengths)], ids.device) - 1]
            logits, states = model.logits(hidden), model.spec.encoder.states_in(state, lengths)
        for place, (sequence, own) in enumerate(zip(row, states or (), strict=True)):
            output = Output(own, logits[place, None], hidden[place, None], is_shared=True)
            sequence.mark_read(output, 0)

    def _lone_draft(self, sequence: TokenSequence, draft: Draft) -> Sequence[int]:
        """Rows that share a pass only at one position would part ways, so a lone one may draft."""
        room = self._context - (0 if self._recurrent else len(sequence.window))
        is_step = sequence.output and sequence.unread == 1 and sequence.room
        return draft([sequence], room, False).get(sequence, ()) if is_step else ()

    def _prefill(self, group: list[TokenSequence], draft: Sequence[int] = ()) -> None:
        """Read sequences of one kind in a plain pass, and any `draft` of the only one."""
        model, first = self._model, group[0]
        with generating(model):
            ids = indices([[*s.window[s.cached :], *draft] for s in group], model.device)
            prefix = state = capacity = history = None
            if first.is_prompted:
                prefix = indices([sequence.unread_prompt for sequence in group], ids.device)
            if first.output:
                whole = whole_output(group)
                is_own = whole and not (whole.is_shared or draft)
                state = first.state if is_own else gather(group, lambda output: output.state)
                if self._stepping == "capacity":  # The state may have a decode batch's spare room.
                    capacity = len(first.window)
            elif longest := max(len(sequence.history) for sequence in group):
                padding = [model.tokenizer.bos] * longest
                history = indices([[*padding, *s.history][-longest:] for s in group], ids.device)
            layout = Layout(prefix=prefix, capacity=capacity, history=history)
            in_chunks = self._recurrent and not draft
            for chunk in ids.split(batch_tokens(model), 1) if in_chunks else [ids]:
                hidden, state = model.advance(chunk, state, layout)
            hidden = hidden[0] if draft else hidden[:, -1].clone()
            logits, count = model.logits(hidden), len(group)
        output = Output(state, logits[-count:], hidden[-count:], is_shared=not first.room)
        if draft:
            first.ahead = Ahead(draft, logits, hidden, output, 0, rewinds=False)
        else:
            for row, sequence in enumerate(group):
                sequence.mark_read(output, row)

    def _batch_for(self, group: list[TokenSequence], idle: list[TokenSequence]) -> DecodeBatch:
        is_prompted, slots = group[0].is_prompted, len(group)
        batch = self._batches.get(is_prompted)
        if batch and batch.suits(group):
            batch.evict(idle)
            return batch
        if batch and slots == batch.slots + 1:  # Requests that join one by one may go on doing so.
            slots += min(2 * slots, _SPARE_SLOTS)
        self._batches[is_prompted] = DecodeBatch(self._model, group, slots, self._verdicts)
        return self._batches[is_prompted]


def _kind(sequence: TokenSequence) -> Hashable:
    """A key that is equal for sequences that can share a plain pass."""
    output = sequence.output
    position = output and (sequence.skipped, sequence.cached, output.shapes)
    return position, sequence.unread, sequence.is_prompted
