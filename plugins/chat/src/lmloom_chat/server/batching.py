"""The loop that runs the model. Jobs come in by a queue, and each reports by a callback."""

import collections
import logging
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_chat.server.protocol import Asked

_ROWS = 32


class Token(NamedTuple):
    """`top` has the likeliest ids in its place. The first of a prompt has no log-probability."""

    symbol: int
    log_prob: float | None = None
    top: Sequence[tuple[int, float]] = ()


class Update(NamedTuple):
    job: "Job"
    text: str = ""
    tokens: Sequence[Token] = ()
    finish: str | None = None
    echo: bool = False
    failed: bool = False


@attrs.define(eq=False)
class Job:
    """One text to write. The first `hidden` ids of its prompt are ours, and not the client's."""

    asked: Asked
    prompt: list[int]
    hidden: int
    options: dict[str, Any]
    report: Callable[[Update], None]
    echo: bool = False
    cancelled: bool = False


class NotingSampler(lmloom.Decoder):
    """Samples with OpenAI's penalties, and notes what the model itself thought of each token.

    `penalty` is the repetition penalty for a client that gives none.
    """

    def __init__(self, model: lmloom.Model, asked: Asked, penalty: float | None) -> None:
        options = asked.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
        if not asked.top_p:  # No mass at all leaves the likeliest token alone.
            options = {"temperature": 0}
        self._sampling, self._asked = lmloom.get("decoder", "sampling")(**options), asked
        penalty = asked.repetition_penalty or penalty
        self._repetition = None
        if penalty:
            self._repetition = lmloom.get("processor", "repetition-penalty")(penalty=penalty)
        self._projection = model.spec.projection
        self._counts: collections.Counter[int] = collections.Counter()
        self.tokens: list[Token] = []

    def adjust_logits(self, logits: Tensor, hypotheses: Sequence[lmloom.Hypothesis]) -> Tensor:
        asked, changes = self._asked, collections.defaultdict(float, self._asked.logit_bias)
        self._own = None if asked.alternatives is None else self._projection.log_probs(logits)
        if self._repetition:
            logits = self._repetition.adjust_logits(logits, hypotheses)
        if asked.presence_penalty or asked.frequency_penalty:
            for symbol, count in self._counts.items():
                changes[symbol] -= asked.presence_penalty + count * asked.frequency_penalty
        if not changes:
            return logits
        symbols = torch.tensor([*changes]).to(logits.device, non_blocking=logits.is_cuda)
        amounts = torch.tensor([[*changes.values()]]).to(logits, non_blocking=logits.is_cuda)
        return logits.index_add(1, symbols, amounts)

    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        chosen: Tensor = self._sampling.choose(log_probs, generator)
        symbol = int(chosen)
        self._counts[symbol] += 1
        if self._own is None:
            self.tokens.append(Token(symbol))
        else:
            self.tokens += _tokens([symbol], _ranked(self._own, chosen, self._asked.alternatives))
        return chosen


class Batcher:
    def __init__(self, model: lmloom.Model, *, model_defaults: bool = True) -> None:
        self.model, self._engine = model, lmloom.Engine(model, rows=_ROWS)
        # The model's repetition penalty is left to our sampler, which must first see the logits.
        defaults = model.tokenizer.generation_defaults if model_defaults else {}
        self._penalty = defaults.get("repetition_penalty")
        self._options: dict[str, Any] = {"bos": False, "model_defaults": model_defaults}
        if self._penalty:
            self._options["repetition_penalty"] = 1.0
        model.generate([], **self._options)  # It refuses defaults that no processor implements.
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._running: dict[lmloom.Request, tuple[Job, NotingSampler]] = {}

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def stop(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        while True:
            while not (self._running and self._waiting.empty()):
                if (job := self._waiting.get()) is None:
                    return
                self._start(job)
            try:
                self._step()
            except Exception as error:  # The model itself has failed, as for want of memory.
                for job, _ in self._running.values():
                    _fail(job, error)
                self._running, self._engine = {}, lmloom.Engine(self.model, rows=_ROWS)

    def _start(self, job: Job) -> None:
        if job.cancelled:
            return
        try:
            if job.echo:
                job.report(Update(job, tokens=self._scored(job), echo=True))
            decoder = NotingSampler(self.model, job.asked, self._penalty)
            request = self._engine.submit(
                job.prompt, decoder=decoder, **self._options, **job.options
            )
            self._running[request] = job, decoder
        except Exception as error:
            _fail(job, error)

    def _step(self) -> None:
        for request, (job, _) in [*self._running.items()]:
            if job.cancelled:
                self._engine.cancel(request)
                del self._running[request]
        for request, text in self._engine.step().items():
            job, decoder = self._running.pop(request) if request.done else self._running[request]
            tokens, decoder.tokens = decoder.tokens, []
            try:
                finish = request.result().finish if request.done else None
            except Exception as error:
                _fail(job, error)
            else:
                job.report(Update(job, text, tokens, "stop" if finish == "eos" else finish))

    def _scored(self, job: Job) -> list[Token]:
        """The tokens of the client's prompt."""
        model, count, own = self.model, job.asked.alternatives, job.prompt[job.hidden :]
        if count is None or not own[1:]:
            return [*map(Token, own)]
        ids = torch.tensor(job.prompt, device=model.device)
        targets, log_probs = ids[job.hidden + 1 :], model.spec.projection.log_probs
        with lmloom.inference(model):
            hidden = model.advance(ids[None, :-1])[0][0, job.hidden :]
            ranked = model.map_logits(
                hidden, lambda z, rows: _ranked(log_probs(z), targets[rows], count)
            )
        return [Token(own[0]), *_tokens(own[1:], ranked)]


def _ranked(log_probs: Tensor, chosen: Tensor, count: int | None) -> Tensor:
    """[rows, 1 + count, 2]: the id and log-probability of the chosen, and then of the likeliest."""
    likeliest = log_probs.topk(min(count or 0, log_probs.shape[1])).indices
    ids = torch.cat([chosen[:, None], likeliest], 1)
    return torch.stack([ids, log_probs.gather(1, ids).nan_to_num(-9999, neginf=-9999)], -1)


def _tokens(ids: Sequence[int], ranked: Tensor) -> list[Token]:
    return [
        Token(symbol, own[1], [(int(i), log_prob) for i, log_prob in top])
        for symbol, (own, *top) in zip(ids, ranked.tolist(), strict=True)
    ]


def _fail(job: Job, error: Exception) -> None:
    logging.getLogger(__name__).error("a request has failed", exc_info=error)
    job.report(Update(job, finish="error", failed=True))
