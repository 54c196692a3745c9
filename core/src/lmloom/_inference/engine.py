"""The engine, which drives all generation. Its requests come and go, and share the model's passes.

In a step, the KV cache (`kv_cache.py`) reads the new tokens of every request in the batch. Then
each request's decoder takes a round of its search (`decoding.py`), which chooses the next tokens.
If the pass has read drafts too (`drafts.py`), a request takes rounds while it follows them.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lmloom._errors import LmloomError
from lmloom._inference.drafts import Drafter, drafts_for
from lmloom._inference.kv_cache import Draft, KVCache
from lmloom._inference.options import DraftSource, make_drafter
from lmloom._inference.prefix_cache import PrefixCache
from lmloom._inference.request import ROWS, Generation, Prompt, Request
from lmloom._inference.windows import refuse_if_labelled
from lmloom._interfaces.network import Network


class Engine:
    """Continues up to `rows` requests in one batch. Others wait, and join it as those finish.

    A prompt that goes on from an earlier request, as in a chat, reads only what is new. Up to
    `cache_bytes` of states are kept for that, and with 0 those of the last request that was alone.
    `draft` is as for `Model.generate`, and serves every request.
    Use it from one thread, and make a new one after changing the model's weights.
    """

    drafter: Drafter | None

    def __init__(
        self, model: Network, *, rows: int = ROWS, cache_bytes: int = 0, draft: DraftSource = None
    ) -> None:
        refuse_if_labelled(model)
        if rows < 1:
            raise LmloomError(f"an engine needs at least one row, got {rows}")
        self._model, self._rows, self._cache = model, rows, KVCache(model)
        self._requests: dict[Request, None] = {}  # in their order
        self._prefixes = PrefixCache(self._cache, cache_bytes)
        self.drafter = make_drafter(draft)
        if self.drafter:
            self.drafter.start(model)  # One that does not suit is refused before any request.

    def submit(self, prompt: str | Sequence[int], *, reusable: int = 0, **options: Any) -> Request:
        """Queue a text, or its ids, with the options of `Model.generate`. A `seed` is its own.

        If later prompts will share only the start of this one, give its tokens as `reusable`.
        """
        request = self._submit([prompt], options)
        is_causal = self._model.spec.encoder.direction == "causal"
        if is_causal and request._root and not request._looks_ahead:
            request._reusable = reusable + options.get("bos", True) if reusable > 0 else 0
        return request

    def _submit(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> Request:
        request = Request(self._model, prompts, self._cache, self.drafter, **options)
        if request._frontier and request._looks_ahead and self._rows > 1:
            request._frontier._cache = KVCache(self._model)  # Its passes would overwrite others.
        self._requests[request] = None
        return request

    def step(self) -> dict[Request, str]:
        """Take a token for each request in the batch, and return the text that each has gained.

        It is empty when there is nothing left to do. With a draft a request may gain several
        tokens. A decoder that looks ahead, as beam search does, finishes within one step.
        """
        if not self._requests:
            return {}
        return {request: request._new_text() for request in self._advance()}

    def _advance(self) -> list[Request]:
        """Take a step, and return the requests that were in its batch."""
        batch = [*itertools.islice(self._requests, self._rows)]
        resumable = [request for request in batch if request._reusable is not None]
        for request in resumable:
            self._resume(request)
            request._latest = None  # A pass that fails may leave its state half written.
        draft = self._draft_for(batch) if self.drafter else None
        self._cache.read([seq for request in batch for seq in request._sequences], draft)
        is_kept = self._prefixes.budget or len(batch) == 1
        for request in batch:
            while True:
                if is_kept and request._reusable is not None:
                    request._latest = request._rows[0]
                request._take_round()
                if request.done or not (draft and request._sequences[0].is_ready):
                    break
            if request.done:
                self.cancel(request)
        return batch

    def _draft_for(self, batch: list[Request]) -> Draft:
        guessers = {
            sequence: request._guessers[hypothesis.prompt]
            for request in batch
            for hypothesis, sequence in request._rows
            if hypothesis.length
        }
        return functools.partial(drafts_for, self._cache, self._model, guessers)

    def _resume(self, request: Request) -> None:
        """A request takes a state only as it joins the batch, so those that wait hold none."""
        frontier, root = request._frontier, request._root
        if frontier and frontier._sequences[0] is root:
            reusable = request._reusable or 0
            request.cached_tokens = self._prefixes.resume(frontier._inputs[0], root, reusable)

    def cancel(self, request: Request) -> None:
        """Stop a request and free its row. The request keeps what it has written."""
        if request not in self._requests:
            return
        if request._frontier and request._root and request._latest:
            prompt, (latest, sequence) = request._frontier._inputs[0], request._latest
            self._prefixes.keep(prompt, request._root)
            self._prefixes.keep([*prompt, *latest.ids], sequence)
        del self._requests[request], request._rounds, request._guessers
        request.done, request._frontier, request._root, request._latest = True, None, None, None


def generate(model: Network, prompts: Sequence[Prompt], **options: Any) -> list[Generation]:
    engine = Engine(model, rows=1, draft=options.pop("draft", None))
    request = engine._submit(prompts, options)
    while not request.done:
        engine._advance()
    return request._results()


def stream(model: Network, prompt: Prompt, **options: Any) -> Iterator[str]:
    """Generate text piece by piece. A wrong option is refused before the first is asked for."""
    engine = Engine(model, rows=1, draft=options.pop("draft", None))
    request = engine._submit([prompt], options)

    def pieces() -> Iterator[str]:
        while not request.done:
            if text := engine.step()[request]:
                yield text
        result = request.result()  # It raises what went wrong, if anything did.
        if result.unfinished:
            cause = "a stop string" if result.finish == "stop" else "max_tokens"
            raise LmloomError(f"the text is unfinished: {cause} cut it off")

    return pieces()
