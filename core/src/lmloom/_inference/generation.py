"""New text for some prompts, by one decoder."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from lmloom._data.chunks import utf8
from lmloom._errors import LmloomError, SpecError
from lmloom._inference.frontier import Frontier
from lmloom._inference.kv_cache import any_positions
from lmloom._inference.rows import Starts
from lmloom._interfaces.decoder import Decoder, Finish, Hypothesis, Processor
from lmloom._interfaces.part import options_of
from lmloom._interfaces.tokenizer import encode
from lmloom._model.network import Network
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._toml.origins import Layer, Origins
from lmloom._toml.reader import TableReader

ROWS = 64  # prompts continued at once


@attrs.frozen(kw_only=True)
class Generation:
    """A continuation, without its prompt, EOS or stop string. `str(generation)` is the text."""

    text: str
    finish: Finish
    ids: tuple[int, ...] = attrs.field(repr=False)

    def __str__(self) -> str:
        return self.text


def make_decoder(
    decoder: Decoder | str, options: Mapping[str, Any]
) -> tuple[Decoder, tuple[Processor, ...]]:
    """A decoder by name or as an object, with `options` checked and set, and its processors.

    An option that the decoder lacks may be `processors`, a list of them, or the name of one.
    Its value is then a table of that processor's options, or the value of the first.
    """
    known = catalog()
    named = known.find("decoder", decoder).load() if isinstance(decoder, str) else decoder
    reader = TableReader(Origins([Layer("", options)]), lambda *name: known.find(*name).load())
    fields = options_of(named if isinstance(named, type) else type(named))
    own, processors = {}, []
    for key, value in options.items():
        if key not in fields and (cls := _processor_named(key)):
            first = dict.fromkeys([*options_of(cls)][:1], value)
            table = {"type": cls, **(value if isinstance(value, Mapping) else first)}
            processors.append(reader.read(Processor, table, (key,)))
        elif key not in fields and key == "processors":
            processors += reader.read(tuple[Processor, ...], value, (key,))
        else:
            own[key] = value
    made: Decoder = reader.read(Decoder, {**own, "type": named})
    if reader.problems:
        raise SpecError(f"the decoder {getattr(named, '__name__', named)}".lower(), reader.problems)
    return made, tuple(processors)


def _processor_named(option: str) -> type | None:
    known, name = catalog(), option.replace("_", "-")
    return known.find("processor", name).load() if known.matches("processor", name) else None


def _default_processors(model: Network, given: Sequence[Processor]) -> tuple[Processor, ...]:
    """Those that came with the model, but for any of which the caller has given another."""
    options = {}
    for name, value in model.tokenizer.generation_defaults.items():
        if not (cls := _processor_named(name)):
            raise LmloomError(
                f"this model is meant to generate with {name}, which no processor implements. "
                "To generate without its settings, use --set model_defaults=false."
            )
        if not any(isinstance(processor, cls) for processor in given):
            options[name] = value
    return make_decoder(DEFAULT, options)[1] if options else ()


class TextGenerator:
    """Continues prompts with one decoder and one stream of random numbers."""

    def __init__(
        self,
        model: Network,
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
        self.model, self.max_tokens, self.bos = model, max_tokens, bos
        stops = [stop] if isinstance(stop, str) else [*stop]
        self.stop = [utf8(each) for each in stops if not isinstance(each, int)]
        self._ends = [each for each in stops if isinstance(each, int)]
        self._special, self._reply = special_tokens, reply
        if max_tokens < 0:
            raise LmloomError(f"max_tokens cannot be negative, got {max_tokens}")
        if not all(self.stop):
            raise LmloomError("a stop string cannot be empty")
        (self.decoder, processors), self.generator = make_decoder(decoder, options), None
        own = _default_processors(model, processors) if model_defaults else ()
        self.processors = (*own, *processors, self.decoder)
        if seed is not None:
            self.generator = torch.Generator(model.device).manual_seed(seed % 2**64)

    @property
    def steps_plainly(self) -> bool:
        """Whether its decoder searches as most do, by a token for each prompt in each round."""
        return type(self.decoder).search is Decoder.search

    def encode(self, prompt: str | Sequence[int]) -> list[int]:
        tokenizer = self.model.tokenizer
        if isinstance(prompt, str | bytes):
            return encode(tokenizer, prompt, special_tokens=self._special)
        for symbol in (each for each in prompt if not 0 <= each < tokenizer.size):
            raise LmloomError(f"the prompt has the id {symbol}, and there are {tokenizer.size:,}")
        return [*prompt]

    def generate(self, prompts: Sequence[str | Sequence[int]]) -> list[Generation]:
        encoded, starts = [*map(self.encode, prompts)], Starts()
        groups = self._groups([*map(len, encoded)])
        searches = [(each, self.frontier([encoded[i] for i in each], starts)) for each in groups]
        answers = [Hypothesis(prompt=0)] * len(prompts)
        while searches:
            group, frontier = searches.pop(0)  # Its cache is freed with it.
            for hypothesis in self.decoder.search(frontier, self.generator):
                answers[group[hypothesis.prompt]] = hypothesis
        return [*map(self.generation, answers)]

    def frontier(self, prompts: list[list[int]], starts: Starts) -> Frontier:
        """What a seed draws for a row depends on which rows are live with it, so those wait."""
        stop: list[bytes | int] = [*self.stop, *self._ends]
        settings = self.max_tokens, stop, self.processors
        rows = None if self.generator else ROWS
        return Frontier(
            self.model,
            prompts,
            *settings,
            bos=self.bos,
            reply=self._reply,
            rows=rows,
            _starts=starts,
        )

    def generation(self, answer: Hypothesis) -> Generation:
        return Generation(
            text=self.before_stop(answer.spelled()).decode(errors="replace"),
            finish=answer.finish or "length",
            ids=answer.ids[:-1] if answer.finish == "eos" else answer.ids,
        )

    def before_stop(self, text: bytes) -> bytes:
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """The prompts of each search. One is enough if they can join it as others finish."""
        by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
        size = (
            None
            if self.steps_plainly and any_positions(self.model) and not self.generator
            else ROWS
        )
        exact = self.generator is not None and self.model.spec.encoder.direction == "prefix"
        for _, run in itertools.groupby(by_length, key=lambda i: exact and lengths[i]):
            while group := list(itertools.islice(run, size)):
                yield group
