"""Whether each way in which a KV cache spares work gives a model the logits of whole passes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from lmloom._inference.sequences import TokenSequence
from lmloom._inference.windows import generating
from lmloom._interfaces.network import Network
from lmloom._model.proofs import Probe, Stepping, agree, tolerance
from lmloom._model.routing import Choices

if TYPE_CHECKING:
    from lmloom._inference.kv_cache import KVCache


def declared_steppings(model: Network) -> list[Stepping]:
    """The ways of stepping that its encoder allows, from the fastest."""
    return ["capacity", "state"] if "capacity" in model.spec.encoder.honours else ["state"]


def fastest_stepping(model: Network, cache_type: type[KVCache]) -> Stepping:
    """The fastest way that gives a short text, beside another, the logits that it has alone."""
    declared, (text, other) = declared_steppings(model), _texts(model)

    def last_logits(stepping: Stepping, *prompts: list[int], steps: int = 0) -> Tensor:
        cache, sequences = cache_type(model, stepping), [TokenSequence(ids, 0) for ids in prompts]
        for symbol in text[2 : 2 + steps]:
            cache.read(sequences)
            sequences = [sequence.then(symbol, room=1) for sequence in sequences]
        return cache.logits(sequences)[-1]

    if model.spec.model.context < 6:
        return declared[0]
    within = tolerance(model)
    with _probing(model) as choices:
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


def resumes(model: Network, cache: KVCache) -> bool:
    """Three tokens are read at once, after a prompt and a step."""
    text = _texts(model)[0][:6]

    def in_parts() -> list[Tensor]:
        head, rest = TokenSequence(text[:2], 0), TokenSequence(text, 0)
        cache.read([head])
        cache.read([stepped := head.then(text[2], room=1)])
        rest.follow(cache.copy(stepped))
        assert rest.state is not None
        return [cache.logits([rest])]

    return _gives(model, cache, in_parts, [TokenSequence(text, 0)])


def checks(model: Network, cache: KVCache, stepping: Stepping) -> bool:
    """A text follows two tokens of a draft of three, beside another that follows none."""
    text, other = _texts(model)

    def drafted() -> list[Tensor]:
        starts = [text[:2], other[:1]][: 1 + (stepping == "capacity")]
        rows = [TokenSequence(ids, 0) for ids in starts]
        drafts = [text[4], text[5], (text[6] + 1) % model.tokenizer.size], [0, 0, 0]
        for place in (2, 3):
            cache.read(rows)
            rows = [row.then(text[place], room=1) for row in rows]
        cache.read(rows, lambda group, *_: dict(zip(group, drafts, strict=False)))
        first = cache.logits([own := rows[0].then(text[4], room=1)])
        rows = [own.then(text[5], 1).then(text[6], 1), *(row.then(1, 1) for row in rows[1:])]
        return [cache.logits(rows)[:1], first]

    wholes = [TokenSequence(text[:end], 0) for end in (7, 5)]
    return model.spec.model.context >= len(text) and _gives(model, cache, drafted, wholes)


def packs(model: Network, cache: KVCache) -> bool:
    """The second of two prompts in a row, and a step after it."""
    text, other = _texts(model)

    def packed() -> list[Tensor]:
        cache.prefill_packed([TokenSequence(other[:3], 3), own := TokenSequence(text[:4], 4)])
        first = cache.logits([own])
        return [cache.logits([own.then(text[4], room=1)]), first]

    return _gives(model, cache, packed, [TokenSequence(text[:end], 4) for end in (5, 4)])


def _gives(
    model: Network, cache: KVCache, fast: Callable[[], list[Tensor]], wholes: list[TokenSequence]
) -> bool:
    """Whether `fast` gives the logits that each of `wholes` gets in one pass."""
    with _probing(model) as choices:
        wanted = [cache.logits([whole]) for whole in wholes]
        choices.follow()
        with contextlib.suppress(Exception):
            return agree(fast(), wanted, tolerance(model))
    return False


@contextlib.contextmanager
def _probing(model: Network) -> Iterator[Choices]:
    with generating(model), Probe(model), Choices(tolerance(model)) as choices:
        yield choices


def _texts(model: Network) -> list[list[int]]:
    return [[(seed * place) % model.tokenizer.size for place in range(1, 8)] for seed in (37, 101)]
