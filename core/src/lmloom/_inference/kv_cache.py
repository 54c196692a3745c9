"""The KV cache: it runs the model on the tokens that sequences have not read yet, in few passes.

A prompt is prefilled in one pass. After that, sequences at any positions share a `DecodeBatch` if
the encoder honours "capacity". Otherwise those at the same position share a pass, so no encoder
steps over padding. A model whose steps are found to differ from a whole pass gets a whole pass for
each sequence and token.

A step can read a draft after each sequence too. A sequence that then follows its draft needs no
pass, and one that leaves it has the rest taken back.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import attrs
import torch
from torch import Tensor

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
from lmloom._interfaces.network import Network
from lmloom._model.proofs import Probe, Stepping, Verdicts, agree, is_watched, tolerance
from lmloom._model.routing import Choices

_SPARE_SLOTS = 12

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

    @functools.cached_property
    def can_check(self) -> bool:
        """Whether a pass over drafts, and the steps after it, get the logits of whole passes."""
        verdicts = self._verdicts
        if self.can_resume and verdicts.checks is None and not is_watched(self._model):
            verdicts.checks = _checks(self._model, self._stepping)
        return self.can_resume and bool(verdicts.checks)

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
            for group in prefills.values():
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
            rest.follow(cache.copy(stepped))
            return rest.state is not None and agree([cache.logits([rest])], [alone], within)
    return False


def _checks(model: Network, stepping: Stepping) -> bool:
    """A text follows two tokens of a draft of three, beside another that follows none."""
    size = model.tokenizer.size
    text, other = ([(seed * place) % size for place in range(1, 8)] for seed in (37, 101))
    cache, within = KVCache(model, stepping), tolerance(model)
    if model.spec.model.context < len(text):
        return False
    with generating(model), Probe(model), Choices(within) as choices:
        wanted = [cache.logits([TokenSequence(text[:end], 0)]) for end in (7, 5)]
        choices.follow()
        with contextlib.suppress(Exception):
            starts = [text[:2], other[:1]][: 1 + (stepping == "capacity")]
            rows = [TokenSequence(ids, 0) for ids in starts]
            drafts = [text[4], text[5], (text[6] + 1) % size], [0, 0, 0]
            for place in (2, 3):
                cache.read(rows)
                rows = [row.then(text[place], room=1) for row in rows]
            cache.read(rows, lambda group, *_: dict(zip(group, drafts, strict=False)))
            first = cache.logits([own := rows[0].then(text[4], room=1)])
            rows = [own.then(text[5], 1).then(text[6], 1), *(row.then(1, 1) for row in rows[1:])]
            return agree([cache.logits(rows)[:1], first], wanted, within)
    return False


def _kind(sequence: TokenSequence) -> Hashable:
    """A key that is equal for sequences that can share a plain pass."""
    output = sequence.output
    position = output and (sequence.skipped, sequence.cached, output.shapes)
    return position, sequence.unread, sequence.is_prompted
