"""The continuations that a decoder is working on, for several prompts at once."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._inference.context import refuse_if_labelled
from lmloom._inference.kv_cache import KVCache, any_positions
from lmloom._inference.rows import Row, Starts, indices
from lmloom._interfaces.decoder import Finish, Hypothesis, Processor
from lmloom._model.network import Network
from lmloom._runtime.devices import to_lists

_LOOK_BACK = 4  # tokens that can change how the next is spelled, as by a space between words


def refuse_unless_generative(model: Network) -> None:
    refuse_if_labelled(model)
    if model.spec.objective.masked:
        raise LmloomError(
            "a masked model defines no probability over strings, so it cannot generate. "
            "Use `fill` to have it predict a word."
        )


class Frontier:
    """In each round a decoder calls `log_probs`, then `extend`, then `advance`.

    A longer prompt becomes `live` when the shorter ones have written up to its length. With `rows`
    it need not wait for them: so many prompts write at once, and the next joins as one finishes.
    A `reply` is spelled as a text of its own, without the space that would join it to the prompt.
    """

    max_tokens: int
    ends: frozenset[int]
    """The ids that finish a hypothesis: EOS, the tokenizer's `stop_ids`, and any among `stop`."""

    def __init__(
        self,
        model: Network,
        prompts: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[bytes | int] = (),
        processors: Sequence[Processor] = (),
        *,
        bos: bool = True,
        reply: bool = False,
        rows: int | None = None,
        _starts: Starts | None = None,
    ) -> None:
        refuse_unless_generative(model)
        prompts = [model.spec.as_prompt(prompt) for prompt in prompts]
        inputs = [[model.tokenizer.bos] * bos + prompt for prompt in prompts]
        if not all(inputs):
            raise LmloomError("without BOS, generating needs a prompt")
        if rows is not None and rows < 1:
            raise LmloomError(f"a frontier needs at least one row, got {rows}")
        self.max_tokens = max_tokens
        ids = [each for each in stop if isinstance(each, int)]
        self.ends = frozenset((model.tokenizer.eos, *model.tokenizer.stop_ids, *ids))
        self._tokenizer = model.tokenizer
        self._stop = [each for each in stop if not isinstance(each, int)]
        self._projection, self._processors = model.spec.projection, processors
        self._unchecked: list[tuple[Processor, Tensor]] = []  # Has each ruled out every token?
        self._cache, self._most = KVCache(model), rows if any_positions(model) else None
        look_back = 0 if reply or model.spec.model.end_prompt else _LOOK_BACK
        roots = [
            Hypothesis(prompt=i, prompt_ids=tuple(p), recent=tuple(p[max(len(p) - look_back, 0) :]))
            for i, p in enumerate(prompts)
        ]
        known, recurrent = Starts() if _starts is None else _starts, model.spec.encoder.recurrent
        firsts = (known.of(each, recurrent=recurrent) for each in inputs)
        starts = zip(roots, firsts, strict=True) if max_tokens else ()
        self._waiting = collections.deque(sorted(starts, key=lambda pair: len(pair[0].prompt_ids)))
        self._go_on([])

    @property
    def live(self) -> list[Hypothesis]:
        """The hypotheses that want a next token. When there are none, the search is over."""
        return [*self._live]

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """The next token's distribution after each of `live`: [hypotheses, vocabulary].

        It is the model's, as the processors leave it.
        """
        logits, live = self._cache.logits(self._rows), self.live
        for processor in self._processors:
            logits = processor.adjust_logits(logits, live)
        log_probs, self._unchecked = self._projection.log_probs(logits), []
        for processor in self._processors:
            if type(processor).adjust_log_probs is not Processor.adjust_log_probs:
                log_probs = processor.adjust_log_probs(log_probs, live).log_softmax(-1)
                log_probs = self._checked(log_probs, processor)
        self._log_probs = log_probs
        return log_probs

    def _checked(self, log_probs: Tensor, processor: Processor) -> Tensor:
        """A GPU is asked in `extend`. Until then it must see no nan, as a draw would crash it."""
        undefined = log_probs.isnan()
        if not log_probs.is_cpu:
            self._unchecked.append((processor, undefined.any()[None]))
            return log_probs.masked_fill(undefined, 0)
        if undefined.any():
            raise _nothing_possible(processor)
        return log_probs

    def extend(self, rows: Iterable[int] | Tensor, ids: Iterable[int] | Tensor) -> list[Hypothesis]:
        """What each of `live[rows]` would be with its token from `ids`. Nothing changes yet.

        Leave tensors on the model's device, and a round waits for a GPU only once, here.
        """
        steps = zip(*self._read(rows, ids), strict=True)
        return [self._child(self._live[row], symbol, log_prob) for row, symbol, log_prob in steps]

    def _read(self, rows: Iterable[int] | Tensor, ids: Iterable[int] | Tensor) -> list[list[Any]]:
        """The rows, the ids and their log-probabilities, on the host."""
        if self._log_probs.is_cpu and self._log_probs.itemsize >= 4:  # NumPy indexes far faster.
            lists = [x.tolist() if isinstance(x, Tensor) else [*map(int, x)] for x in (rows, ids)]
            return [*lists, self._log_probs.numpy(force=True)[*lists].tolist()]
        device = self._log_probs.device
        places = _on_device(rows, device), _on_device(ids, device)
        failures = [failure for _, failure in self._unchecked]
        rows, ids, log_probs, *failed = to_lists(*places, self._log_probs[places], *failures)
        for (processor, _), (has_failed,) in zip(self._unchecked, failed, strict=True):
            if has_failed:
                raise _nothing_possible(processor)
        return [rows, ids, log_probs]

    def advance(self, hypotheses: Iterable[Hypothesis]) -> None:
        """Go on with the unfinished among these extensions, and drop the others."""
        index = {each: number for number, each in enumerate(self._live)}
        moves = [(index[h.parent], h) for h in hypotheses if h.parent and not h.finish]
        self._go_on(
            [
                (h, self._rows[i].then(h._recent[-1], self.max_tokens - h.length - 1))
                for i, h in sorted(moves, key=lambda move: move[0])
            ]
        )

    def _go_on(self, pairs: list[tuple[Hypothesis, Row]]) -> None:
        """With these, and with the waiting prompts whose turn has come."""
        waiting = self._waiting
        if self._most:
            for _ in range(min(self._most - len({h.prompt for h, _ in pairs}), len(waiting))):
                pairs.append(waiting.popleft())
        elif waiting:
            leader, _ = pairs[0] if pairs else waiting[0]
            while (
                waiting and len(waiting[0][0].prompt_ids) == len(leader.prompt_ids) + leader.length
            ):
                pairs.append(waiting.popleft())
        pairs.sort(key=lambda pair: pair[0].prompt)
        self._live, self._rows = [h for h, _ in pairs], [row for _, row in pairs]

    def _child(self, parent: Hypothesis, symbol: int, log_prob: float) -> Hypothesis:
        decode, recent = self._tokenizer.decode_bytes, (*parent._recent, symbol)
        piece = b"" if symbol in self.ends else decode(recent)[len(decode(parent._recent)) :]
        tail = parent._tail + piece
        finish: Finish | None = None
        if symbol in self.ends:
            finish = "eos"
        elif any(stop in tail for stop in self._stop):
            finish = "stop"
        elif parent.length + 1 == self.max_tokens:
            finish = "length"
        return Hypothesis(
            prompt=parent.prompt,
            prompt_ids=parent.prompt_ids,
            length=parent.length + 1,
            log_prob=parent.log_prob + log_prob,
            finish=finish,
            parent=parent,
            recent=recent[-_LOOK_BACK:],
            piece=piece,
            tail=_unsettled(tail, self._stop),
        )


def _on_device(values: Iterable[int] | Tensor, device: torch.device) -> Tensor:
    if not isinstance(values, Tensor):
        return indices([*values], device)
    return values.to(device, non_blocking=device.type == "cuda")


def _nothing_possible(processor: Processor) -> LmloomError:
    return LmloomError(f"after {type(processor).__name__}, no token is possible")


def _unsettled(text: bytes, stops: Sequence[bytes]) -> bytes:
    """The longest end of `text` that a stop string starts with."""
    starts = (stop[:size] for stop in stops for size in range(1, len(stop)))
    return max((start for start in starts if text.endswith(start)), key=len, default=b"")
