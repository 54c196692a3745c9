"""A request: its options, its rounds of a decoder's search or loop, and the text that it gives."""

import codecs
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from lmloom._errors import LmloomError
from lmloom._inference.decoding import Decoder, Frontier, PromptGenerators, opened
from lmloom._inference.drafts import Drafter, Guesser
from lmloom._inference.hypotheses import Finish, Hypothesis, Speller
from lmloom._inference.kv_cache import KVCache
from lmloom._inference.options import (
    decoder_for,
    default_processors,
    make_decoder,
)
from lmloom._inference.sequences import TokenSequence
from lmloom._inference.windows import generating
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
        name, has_loop = type(decoder).__name__, decoder.has_own_loop
        self._looks_ahead = has_loop or type(decoder).search is not Decoder.search
        if drafter and self._looks_ahead:
            raise LmloomError(f"{name} does not write token by token, so it cannot use a draft")
        if has_loop and len(processors) > 1:
            idle = type(processors[0]).__name__
            raise LmloomError(f"{name} has a loop of its own, in which {idle} would do nothing")
        if has_loop:
            own = reply or model.spec.model.end_prompt
            speller = Speller(model.tokenizer, max_tokens, stops, own=own)
            inputs = opened(model, ids, bos=bos) if max_tokens else []

            def write(ids: list[int], generator: torch.Generator | None) -> Iterator[int]:
                return decoder.write(model, ids, max_tokens, generator)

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
        guesser = self._guessers.pop(grown.prompt, None)
        if guesser and guesser.error:
            raise guesser.error
        if self._frontier and self._new_guesser and not grown.finish:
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
    write: Callable[[list[int], torch.Generator | None], Iterator[int]],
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
            symbols = iter(write([*ids], own))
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


def _ids_of(prompt: Prompt, tokenizer: Tokenizer, special_tokens: bool) -> list[int]:
    if isinstance(prompt, str | bytes):
        return encode(tokenizer, prompt, special_tokens=special_tokens)
    for symbol in prompt:
        if not 0 <= symbol < tokenizer.size:
            raise LmloomError(f"the prompt has the id {symbol}, and there are {tokenizer.size:,}")
    return [*prompt]
