"""Distributions to tokens: the interfaces of decoders and processors, and what they work on."""

from __future__ import annotations

import abc
import collections
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._inference.hypotheses import Hypothesis, Speller
from lmloom._inference.kv_cache import KVCache
from lmloom._inference.sequences import TokenSequence, indices
from lmloom._inference.windows import refuse_if_labelled
from lmloom._interfaces.callback import declared_flops
from lmloom._interfaces.network import Network
from lmloom._interfaces.part import Part
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._runtime.devices import to_lists


class Processor(Part):
    """Changes the next token's distribution, under any decoder. Override either method.

    Each gets [hypotheses, vocabulary], and returns that shape.
    """

    kind = "processor"

    needs_eos: bool = False
    """Whether a text is `unfinished` if a stop string or `max_tokens` ends it."""

    def start(self, tokenizer: Tokenizer, ends: frozenset[int]) -> Processor:
        """The processor for one search, in which the ids `ends` finish a text. By default, this."""
        return self

    def adjust_logits(self, logits: Tensor, hypotheses: Sequence[Hypothesis]) -> Tensor:
        """Change the logits, before the projection."""
        return logits

    def adjust_log_probs(self, log_probs: Tensor, hypotheses: Sequence[Hypothesis]) -> Tensor:
        """Change what the projection and earlier processors leave. The core normalises it."""
        return log_probs


class Decoder(Processor):
    """Chooses the tokens of generated text. Implement `choose`, and `search` to look ahead.

    It is also the last of the processors, and so can see the tokens so far. For a model that does
    not write from left to right, implement `write` as well.
    """

    kind = "decoder"

    @abc.abstractmethod
    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        """An id for each row of `log_probs`, [rows, vocabulary]. Draw from `generator` alone."""

    def choose_separately(self, log_probs: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """What `choose` gives each row with that row's generator. Override it only for speed."""
        rows = zip(log_probs.split(1), generators, strict=True)
        return torch.cat([torch.as_tensor(self.choose(row, generator)) for row, generator in rows])

    def log_odds_bound(self, log_odds: Tensor) -> Tensor:
        """The most that ln(p(y) / p(x)) can be in `choose`, given the most in the model."""
        return torch.full_like(log_odds, math.inf)

    def search(self, frontier: Frontier, generator: torch.Generator | None) -> Iterator[Hypothesis]:
        """Yield hypotheses as they become certain. The last for each prompt is its answer.

        By default each prompt draws from a generator of its own, which `generator` seeds.
        """
        own = None if generator is None else PromptGenerators(frontier._inputs, generator)
        while live := frontier.live:
            log_probs = frontier.log_probs()
            if own is None:
                ids = self.choose(log_probs, None)
            else:
                ids = self.choose_separately(log_probs, own.of(live, log_probs.device))
            chosen = frontier.extend(range(len(ids)), ids)
            if math.isnan(sum([hypothesis.log_prob for hypothesis in chosen])):
                raise LmloomError("the next token's probabilities are nan. Has the model diverged?")
            frontier.advance(chosen)
            if own:
                own.forget(hypothesis for hypothesis in chosen if hypothesis.finish)
            yield from chosen

    def write(
        self, model: Network, ids: list[int], max_tokens: int, generator: torch.Generator | None
    ) -> Iterator[int]:
        """A loop of its own, in place of `search`. It yields the tokens after `ids`, in order.

        It calls the model itself, in evaluation mode, and no processor applies. The core stops
        asking for tokens at EOS, at a stop string and at `max_tokens`.
        """
        raise NotImplementedError

    @property
    def has_own_loop(self) -> bool:
        """Whether its class implements `write`."""
        return type(self).write is not Decoder.write


class PromptGenerators:
    """A generator for each prompt, whose draws depend on no other prompt but its earlier copies."""

    def __init__(self, prompts: list[list[int]], parent: torch.Generator) -> None:
        base = int(torch.randint(2**62, (), generator=parent, device=parent.device))
        copies = collections.Counter[int]()
        self._seeds: list[int] = []
        for ids in prompts:
            seed = zlib.crc32(np.array([base, *ids], np.int64).tobytes())
            self._seeds.append(seed + copies[seed])
            copies[seed] += 1
        self._live: dict[int, torch.Generator] = {}

    def of(self, live: list[Hypothesis], device: torch.device) -> list[torch.Generator]:
        """A generator for each hypothesis. Each takes kilobytes, so it is made when needed."""
        for hypothesis in live:
            if (prompt := hypothesis.prompt) not in self._live:
                self._live[prompt] = torch.Generator(device).manual_seed(self._seeds[prompt])
        return [self._live[hypothesis.prompt] for hypothesis in live]

    def forget(self, finished: Iterable[Hypothesis]) -> None:
        for hypothesis in finished:
            del self._live[hypothesis.prompt]


def refuse_unless_generative(model: Network) -> None:
    refuse_if_labelled(model)
    if model.spec.objective.masked:
        raise LmloomError(
            "a masked model has no distribution of the next token, so it cannot generate but with "
            "a decoder that has a loop of its own. Use `fill` to have it predict a word."
        )


def opened(model: Network, prompts: Iterable[Sequence[int]], *, bos: bool) -> list[list[int]]:
    """The ids that the model reads for each prompt."""
    first = [model.tokenizer.bos] if bos else []
    inputs = [[*first, *model.spec.as_prompt(prompt)] for prompt in prompts]
    if not all(inputs):
        raise LmloomError("without BOS, generating needs a prompt")
    return inputs


class Frontier:
    """The hypotheses of a search. Each round calls `log_probs`, `extend` and then `advance`.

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
        _cache: KVCache | None = None,
    ) -> None:
        refuse_unless_generative(model)
        spec, tokenizer = model.spec, model.tokenizer
        self._inputs = opened(model, prompts, bos=bos)
        if rows is not None and rows < 1:
            raise LmloomError(f"a frontier needs at least one row, got {rows}")
        self.max_tokens = max_tokens
        self._speller = Speller(tokenizer, max_tokens, stop, own=reply or spec.model.end_prompt)
        self.ends, self._projection = self._speller.ends, spec.projection
        self._processors = [processor.start(tokenizer, self.ends) for processor in processors]
        self._cache = _cache or KVCache(model)
        self._unchecked: list[tuple[Processor, Tensor]] = []  # Has it ruled out every token?

        self._most_prompts = rows or math.inf
        self._joins_anywhere = rows is not None and "capacity" in spec.encoder.honours
        inputs = self._inputs if max_tokens else ()
        roots = [self._speller.root(i, ids[1:] if bos else ids) for i, ids in enumerate(inputs)]
        roots.sort(key=_position)
        self._waiting = collections.deque(
            (root, self._cache.start(self._inputs[root.prompt])) for root in roots
        )
        self._held: list[tuple[Hypothesis, TokenSequence]] = []
        self._schedule([])

    @property
    def live(self) -> list[Hypothesis]:
        """The hypotheses that want a next token. When there are none, the search is over."""
        return [*self._live]

    def log_probs(self) -> Tensor:
        """The next token's distribution after each of `live`: [hypotheses, vocabulary].

        It is the model's, as the processors leave it.
        """
        with torch.set_grad_enabled(False):
            logits, live = self._cache.logits(self._sequences), self.live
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
        """Refuse any nan. On a GPU, where a draw would crash, hide it until `extend` asks."""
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
        steps = zip(*self._on_host(rows, ids), strict=True)
        child = self._speller.child
        return [child(self._live[row], symbol, log_prob) for row, symbol, log_prob in steps]

    def _on_host(self, *places: Iterable[int] | Tensor) -> list[list[Any]]:
        """The rows, the ids and their log-probabilities, as lists."""
        log_probs = self._log_probs
        if log_probs.is_cpu and log_probs.itemsize >= 4:  # NumPy indexes far faster.
            lists = [x.tolist() if isinstance(x, Tensor) else [*map(int, x)] for x in places]
            with declared_flops(0):  # It only looks them up.
                return [*lists, log_probs.numpy(force=True)[*lists].tolist()]
        tensors = [_on_device(x, log_probs.device) for x in places]
        failures = [failure for _, failure in self._unchecked]
        lists = to_lists(*tensors, log_probs[*tensors], *failures)
        for (processor, _), (has_failed,) in zip(self._unchecked, lists[3:], strict=True):
            if has_failed:
                raise _nothing_possible(processor)
        return lists[:3]

    def advance(self, hypotheses: Iterable[Hypothesis]) -> None:
        """Go on with the unfinished among these extensions, and drop the others."""
        rows = {parent: row for row, parent in enumerate(self._live)}
        growing = [(rows[h.parent], h) for h in hypotheses if h.parent and not h.finish]
        running = []
        for row, child in sorted(growing, key=lambda pair: pair[0]):
            room = self.max_tokens - child.length - 1
            running.append((child, self._sequences[row].then(child._recent[-1], room)))
        self._schedule(running)

    def _schedule(self, running: list[tuple[Hypothesis, TokenSequence]]) -> None:
        """Make these live, and with them the waiting prompts that can share their passes.

        But while some follow their drafts, and so need no pass, the others are held back.
        """
        if self._held:
            running = sorted([*running, *self._held], key=lambda pair: pair[0].prompt)
        ready = [pair for pair in running if pair[1].is_ready]
        self._held = [pair for pair in running if not pair[1].is_ready] if ready else []
        if ready:
            running = ready
        elif self._waiting:
            free = self._most_prompts - len({hypothesis.prompt for hypothesis, _ in running})
            while self._waiting and free > 0:
                is_level = not running or _position(self._waiting[0][0]) == _position(running[0][0])
                if not (self._joins_anywhere or is_level):
                    break
                running.append(self._waiting.popleft())
                free -= 1
            running.sort(key=lambda pair: pair[0].prompt)
        self._live = [hypothesis for hypothesis, _ in running]
        self._sequences = [sequence for _, sequence in running]


def _position(hypothesis: Hypothesis) -> int:
    return len(hypothesis.prompt_ids) + hypothesis.length


def _on_device(values: Iterable[int] | Tensor, device: torch.device) -> Tensor:
    if not isinstance(values, Tensor):
        return indices([*values], device)
    return values.to(device, non_blocking=device.type == "cuda")


def _nothing_possible(processor: Processor) -> LmloomError:
    return LmloomError(f"after {type(processor).__name__}, no token is possible")
