"""The engine, which drives all generation. Its requests come and go, and share the model's passes.

In a step, the KV cache (`kv_cache.py`) reads the new tokens of every request in the batch. Then
each request's decoder takes a round of its search (`decoding.py`), which chooses the next tokens.
If the pass has read drafts too (`drafts.py`), a request takes rounds while it follows them.
"""

import codecs
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from lmloom._errors import LmloomError
from lmloom._inference.decoding import Decoder, Frontier, PromptGenerators, opened
from lmloom._inference.drafts import Drafter, Guesser, drafts_for
from lmloom._inference.hypotheses import Finish, Hypothesis, Speller
from lmloom._inference.kv_cache import Draft, KVCache
from lmloom._inference.options import DraftSource, default_processors, make_decoder, make_drafter
from lmloom._inference.prefix_cache import PrefixCache
from lmloom._inference.sequences import TokenSequence
from lmloom._inference.windows import generating, refuse_if_labelled
from lmloom._interfaces.network import Network
from lmloom._interfaces.tokenizer import Tokenizer, encode, utf8
from lmloom._registry.catalog import DEFAULT

ROWS = 64  # prompts continued at once

Prompt = str | Sequence[int]


@attrs.frozen(kw_only=True)
class Generation:
    """A continuation, without its prompt, EOS or stop string. `str(generation)` is the text.

    It is `unfinished` if it had to fit a schema or the like, and was cut off before its EOS.
    """

    text: str
    finish: Finish
    ids: tuple[int, ...] = attrs.field(repr=False)
    unfinished: bool = attrs.field(default=False, repr=False)

    def __str__(self) -> str:
        return self.text


class Request:
    """A prompt that an `Engine` continues. It is `done` once it ends, fails or is cancelled."""

    done: bool
    cached_tokens: int
    """How many of its prompt's tokens the model did not have to read again."""

    drafted_tokens: int
    """How many of its tokens were guessed right by a drafter, and so took no pass of their own."""

    def __init__(
        self,
        model: Network,
        prompts: Sequence[Prompt],
        cache: KVCache,
        drafter: Drafter | None,
        /,
        max_tokens: int = 200,
        stop: str | Sequence[str | int] = (),
        seed: int | None = None,
        decoder: Decoder | str = DEFAULT,
        bos: bool = True,
        special_tokens: bool = False,
        reply: bool = False,
        model_defaults: bool = True,
        **options: Any,
    ) -> None:
        """Only `generate` gives several prompts, so that one call of the decoder serves all."""
        stop = [stop] if isinstance(stop, str) else stop
        stops = [end if isinstance(end, int) else utf8(end) for end in stop]
        if max_tokens < 0:
            raise LmloomError(f"max_tokens cannot be negative, got {max_tokens}")
        if not isinstance(seed, numbers.Integral | None):
            raise LmloomError(f"seed must be a whole number, got {seed!r}")
        if b"" in stops:
            raise LmloomError("a stop string cannot be empty")
        decoder, given = make_decoder(decoder_for(model, decoder), options)
        defaults = default_processors(model.tokenizer, given) if model_defaults else ()
        processors = (*defaults, *given, decoder)
        generator = None
        if seed is not None:
            generator = torch.Generator(model.device).manual_seed(int(seed) % 2**64)
        ids = [_ids_of(prompt, model.tokenizer, special_tokens) for prompt in prompts]

        self.done, self.cached_tokens, self.drafted_tokens = False, 0, 0
        self._streamed = Hypothesis(prompt=0)
        self._answers = [self._streamed] * len(ids)
        self._frontier: Frontier | None = None
        has_loop = type(decoder).write is not Decoder.write
        self._looks_ahead = has_loop or type(decoder).search is not Decoder.search
        if drafter and self._looks_ahead:
            name = type(decoder).__name__
            raise LmloomError(f"{name} does not write token by token, so it cannot use a draft")
        if has_loop:
            if len(processors) > 1:
                raise LmloomError(
                    f"{type(decoder).__name__} has a loop of its own, in which "
                    f"{type(processors[0]).__name__} would do nothing"
                )
            own = reply or model.spec.model.end_prompt
            speller = Speller(model.tokenizer, max_tokens, stops, own=own)
            inputs = opened(model, ids, bos=bos) if max_tokens else []
            write = functools.partial(decoder.write, model, max_tokens=max_tokens)
            self._rounds = _own_rounds(model, write, speller, inputs, generator, self._answers)
        else:
            self._frontier = Frontier(
                model,
                ids,
                max_tokens,
                stops,
                processors,
                bos=bos,
                reply=reply,
                rows=ROWS,
                _cache=cache,
            )
            speller = self._frontier._speller
            self._rounds = _rounds(decoder, self._frontier, generator, self._answers)
        self._root = next(iter(self._sequences), None)  # None if it is to write nothing
        self._new_guesser = drafter and functools.partial(Guesser, model, drafter)
        self._guessers: dict[int, Guesser] = {}  # by prompt
        self._needs_eos = any(processor.needs_eos for processor in processors)
        self._stop_strings = speller.stop_strings
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._error: Exception | None = None
        self._reusable: int | None = None  # None unless it uses the prefix cache
        self._latest: tuple[Hypothesis, TokenSequence] | None = None  # that the model has read

    def result(self) -> Generation:
        """What it has written so far. If its decoder or a processor failed, it raises that."""
        return self._results()[0]

    def _results(self) -> list[Generation]:
        if self._error:
            raise self._error
        return [
            Generation(
                text=self._before_stop(answer.spelled()).decode(errors="replace"),
                finish=answer.finish or "length",
                ids=answer.ids[:-1] if answer.finish == "eos" else answer.ids,
                unfinished=self._needs_eos and answer.finish != "eos",
            )
            for answer in self._answers
        ]

    @property
    def _sequences(self) -> list[TokenSequence]:
        return self._frontier._sequences if self._frontier else []

    @property
    def _rows(self) -> list[tuple[Hypothesis, TokenSequence]]:
        return [*zip(self._frontier._live if self._frontier else (), self._sequences, strict=True)]

    def _take_round(self) -> None:
        try:
            rows = self._rows if self._new_guesser else ()
            self.done = not next(self._rounds, False)
            for hypothesis, sequence in rows:
                self._tell_guesser(self._answers[hypothesis.prompt], sequence)
        except Exception as error:  # It must not harm the other requests.
            self.done, self._error = True, error

    def _tell_guesser(self, grown: Hypothesis, before: TokenSequence) -> None:
        assert self._frontier and self._new_guesser  # noqa: PT018
        guesser = self._guessers.pop(grown.prompt, None)
        if guesser and guesser.error:
            raise guesser.error
        if not grown.finish:
            guesser = guesser or self._new_guesser(self._frontier._inputs[grown.prompt])
            guesser.saw(grown.recent[-1], before.last[1])
            self._guessers[grown.prompt] = guesser
            self.drafted_tokens += bool(before.ahead and before.ahead.ids[0] == grown.recent[-1])

    def _new_text(self) -> str:
        """The text since the last call. Part of a character or of a stop string is held back."""
        before, answer = self._streamed, self._answers[0]
        self._streamed = answer
        text = before._tail + answer.spelled(since=before.length)
        if not self.done:
            text = text.removesuffix(answer._tail)
        return self._characters.decode(self._before_stop(text), final=self.done)

    def _before_stop(self, text: bytes) -> bytes:
        places = [text.index(stop) for stop in self._stop_strings if stop in text]
        return text[: min(places)] if places else text


def _rounds(
    decoder: Decoder,
    frontier: Frontier,
    generator: torch.Generator | None,
    answers: list[Hypothesis],
) -> Iterator[bool]:
    """Run a search into `answers`. It pauses when it has had a hypothesis for each live prompt."""
    due = len(frontier._live)
    for hypothesis in decoder.search(frontier, generator):
        answers[hypothesis.prompt] = hypothesis
        due -= 1
        if due == 0 and frontier._live:
            yield True
            due = min(len(frontier._live), len(answers))


def _own_rounds(
    model: Network,
    write: Callable[..., Iterator[int]],
    speller: Speller,
    inputs: list[list[int]],
    generator: torch.Generator | None,
    answers: list[Hypothesis],
) -> Iterator[bool]:
    """Run a decoder's own loop into `answers`, prompt by prompt. It pauses after each token."""
    generators = generator and PromptGenerators(inputs, generator)
    for number, ids in enumerate(inputs):
        answer = speller.root(number, ids[ids[0] == model.tokenizer.bos :])
        own = generators.of([answer], model.device)[0] if generators else None
        with generating(model):
            symbols = iter(write([*ids], generator=own))
        while not answer.finish:
            with generating(model):
                symbol = int(next(symbols, model.tokenizer.eos))
            if not 0 <= symbol < model.tokenizer.size:
                size = model.tokenizer.size
                raise LmloomError(f"the decoder wrote the id {symbol}, and there are {size:,}")
            answers[number] = answer = speller.child(answer, symbol, 0.0)
            if not answer.finish:
                yield True
        if generators:
            generators.forget([answer])


def decoder_for(model: Network, asked: Decoder | str) -> Decoder | str:
    """The decoder that was asked for, or in place of the default any that the objective names."""
    return model.spec.objective.decoder or asked if asked == DEFAULT else asked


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


def _ids_of(prompt: Prompt, tokenizer: Tokenizer, special_tokens: bool) -> list[int]:
    if isinstance(prompt, str | bytes):
        return encode(tokenizer, prompt, special_tokens=special_tokens)
    for symbol in prompt:
        if not 0 <= symbol < tokenizer.size:
            raise LmloomError(f"the prompt has the id {symbol}, and there are {tokenizer.size:,}")
    return [*prompt]
