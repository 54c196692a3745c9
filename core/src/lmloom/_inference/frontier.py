"""The continuations that a decoder is working on, for several prompts at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._inference.context import refuse_if_labelled
from lmloom._inference.kv_cache import KVCache
from lmloom._interfaces.decoder import Finish, Hypothesis, Processor
from lmloom._model.network import Network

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

    All rows are at one position. A longer prompt reads on unseen while shorter ones write, and
    becomes `live` when they reach its end.
    """

    max_tokens: int
    ends: frozenset[int]
    """The ids that finish a hypothesis: EOS, and the tokenizer's `stop_ids`."""

    def __init__(
        self,
        model: Network,
        prompts: Sequence[list[int]],
        max_tokens: int,
        stop: Sequence[bytes] = (),
        processors: Sequence[Processor] = (),
        *,
        bos: bool = True,
    ) -> None:
        refuse_unless_generative(model)
        prompts = [model.spec.as_prompt(prompt) for prompt in prompts]
        inputs = [[model.tokenizer.bos] * bos + prompt for prompt in prompts]
        if not all(inputs):
            raise LmloomError("without BOS, generating needs a prompt")
        self.max_tokens = max_tokens
        self.ends = frozenset((model.tokenizer.eos, *model.tokenizer.stop_ids))
        self._tokenizer, self._prompts, self._stop = model.tokenizer, inputs, stop
        self._projection, self._processors = model.spec.projection, processors
        self._position = min(lengths := [len(each) for each in inputs])
        starts = [each[: self._position] for each in inputs]
        self._cache = KVCache(model, torch.tensor(starts), lengths)
        look_back = 0 if model.spec.model.end_prompt else _LOOK_BACK  # An EOS starts a new text.
        roots = [
            Hypothesis(prompt=i, prompt_ids=tuple(p), recent=tuple(p[max(len(p) - look_back, 0) :]))
            for i, p in enumerate(prompts)
        ]
        self._rows = roots if max_tokens else []

    @property
    def live(self) -> list[Hypothesis]:
        """The hypotheses that want a next token. When there are none, the search is over."""
        return [row for row in self._rows if not self._in_prompt(row)]

    @torch.no_grad()
    def log_probs(self) -> Tensor:
        """The next token's distribution after each of `live`: [hypotheses, vocabulary].

        It is the model's, as the processors leave it.
        """
        writing = [index for index, row in enumerate(self._rows) if not self._in_prompt(row)]
        every, live = self._cache.logits(), self.live
        logits = every if len(writing) == len(every) else every[writing]
        for processor in self._processors:
            logits = processor.adjust_logits(logits, live)
        log_probs = self._projection.log_probs(logits)
        for processor in self._processors:
            if type(processor).adjust_log_probs is not Processor.adjust_log_probs:
                log_probs = processor.adjust_log_probs(log_probs, live).log_softmax(-1)
                if log_probs.isnan().any():
                    raise LmloomError(f"after {type(processor).__name__}, no token is possible")
        self._log_probs = log_probs
        return log_probs

    def extend(self, rows: Iterable[int], ids: Iterable[int]) -> list[Hypothesis]:
        """What each of `live[rows]` would be with its token from `ids`. Nothing changes yet."""
        rows, ids, live = list(rows), list(ids), self.live
        steps = zip(rows, ids, self._log_probs[rows, ids].tolist(), strict=True)
        return [self._child(live[row], symbol, log_prob) for row, symbol, log_prob in steps]

    def advance(self, hypotheses: Iterable[Hypothesis]) -> None:
        """Go on with the unfinished among these extensions, and drop the others."""
        index = {row: number for number, row in enumerate(self._rows)}
        moves = [
            (index[h.parent], h._recent[-1], h) for h in hypotheses if h.parent and not h.finish
        ]
        for row in filter(self._in_prompt, self._rows):
            moves.append((index[row], self._prompts[row.prompt][self._position], row))
        moves.sort(key=lambda move: move[0])
        self._cache.append([symbol for _, symbol, _ in moves], [number for number, _, _ in moves])
        self._rows, self._position = [row for _, _, row in moves], self._position + 1
        while self._rows and not self.live:
            ids = [self._prompts[row.prompt][self._position] for row in self._rows]
            self._cache.append(ids, list(range(len(ids))))
            self._position += 1

    def _in_prompt(self, row: Hypothesis) -> bool:
        return self._position < len(self._prompts[row.prompt])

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


def _unsettled(text: bytes, stops: Sequence[bytes]) -> bytes:
    """The longest end of `text` that a stop string starts with."""
    starts = (stop[:size] for stop in stops for size in range(1, len(stop)))
    return max((start for start in starts if text.endswith(start)), key=len, default=b"")
