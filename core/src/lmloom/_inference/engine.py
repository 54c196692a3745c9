"""Requests that come and go, and share the model's passes."""

import codecs
import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch

from lmloom._errors import LmloomError
from lmloom._inference.frontier import refuse_unless_generative
from lmloom._inference.generation import ROWS, Generation, TextGenerator
from lmloom._inference.kv_cache import KVCache
from lmloom._inference.rows import Row, Starts
from lmloom._interfaces.decoder import Hypothesis
from lmloom._model.network import Network


class Request:
    """A prompt that an `Engine` continues. It is `done` once it ends, fails or is cancelled."""

    done: bool

    def __init__(self, writer: TextGenerator, prompt: list[int], starts: Starts) -> None:
        self.done, self._writer = False, writer
        self._frontier = writer.frontier([prompt], starts)
        self._roots = self._frontier._rows  # one, unless it is to write nothing
        self._start = [writer.model.tokenizer.bos] * writer.bos + writer.model.spec.as_prompt(
            prompt
        )
        self._search = writer.decoder.search(self._frontier, writer.generator)
        self._answer, self._held = Hypothesis(prompt=0), b""
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._error: Exception | None = None

    def result(self) -> Generation:
        """What it has written so far. If its decoder or a processor failed, it raises that."""
        if self._error:
            raise self._error
        return self._writer.generation(self._answer)

    def _go_on_from(self, earlier: Self, hypothesis: Hypothesis, row: Row) -> None:
        """If its prompt begins with that text, or with that prompt, it reads only the rest."""
        known = [([*earlier._start, *hypothesis.ids], row), (earlier._start, earlier._roots[0])]
        for root, (ids, read) in itertools.product(self._roots, known):
            if not root.source and self._start[:-2][: len(ids)] == ids:
                root.follow(read)

    def _write(self) -> str:
        """Part of a character, or of what may be a stop string, is held back."""
        try:
            grown = next(self._search, None)
        except Exception as error:  # It must not harm the other requests.
            grown, self._error = None, error
        new = self._held + (grown.spelled(since=self._answer.length) if grown else b"")
        self.done = not grown or bool(grown.finish and not self._frontier.live)
        self._answer = grown or self._answer
        self._held = b"" if self.done else self._answer._tail
        settled = self._writer.before_stop(new.removesuffix(self._held))
        return self._characters.decode(settled, final=self.done)


class Engine:
    """Continues up to `rows` requests in one batch. Others wait, and join it as those finish.

    A request that is alone, and goes on from the one before as a chat does, reads only what is new.
    Use it from one thread, and make a new one after changing the model's weights.
    """

    def __init__(self, model: Network, *, rows: int = ROWS) -> None:
        refuse_unless_generative(model)
        if rows < 1:
            raise LmloomError(f"an engine needs at least one row, got {rows}")
        self._model, self._rows = model, rows
        self._cache, self._starts = KVCache(model), Starts()
        self._last: tuple[Request, Hypothesis, Row] | None = None  # if it was read alone
        self._requests: dict[Request, None] = {}  # in their order

    def submit(self, prompt: str | Sequence[int], **options: Any) -> Request:
        """Queue a text, or its ids, with the options of `Model.generate`. A `seed` is its own."""
        writer = TextGenerator(self._model, **options)
        request = Request(writer, writer.encode(prompt), self._starts)
        if self._last and not self._requests:
            request._go_on_from(*self._last)
        self._requests[request] = None
        return request

    def step(self) -> dict[Request, str]:
        """Take a token for each request in the batch, and return the text that each has gained.

        It is empty when there is nothing left to do. A decoder that looks ahead, as beam search
        does, finishes its request within one step.
        """
        batch = [*itertools.islice(self._requests, self._rows)]
        rows = [row for request in batch for row in request._frontier._rows]
        with torch.no_grad():
            self._cache.read(rows)
        if batch:
            alone = len(batch) == len(rows) == 1 and batch[0]._writer.steps_plainly
            causal = self._model.spec.encoder.direction == "causal"
            self._last = (
                (batch[0], batch[0]._frontier.live[0], rows[0]) if alone and causal else None
            )
        written = {request: request._write() for request in batch}
        for request in filter(lambda each: each.done, batch):
            self.cancel(request)
        return written

    def cancel(self, request: Request) -> None:
        """Free its row. It keeps what it has written."""
        if request in self._requests:
            del self._requests[request], request._search, request._frontier
            request.done = True
            if not (self._last and self._last[0] is request):
                request._roots = []
