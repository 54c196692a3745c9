"""Speculative decoding: a drafter guesses some tokens, and one pass of the model checks them all.

The decoder still chooses every token from the model's own distribution. If it chooses the one that
was guessed, the distribution after that is known already. So a draft changes nothing but the speed.
"""

import abc
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._inference.kv_cache import KVCache
from lmloom._inference.sequences import TokenSequence
from lmloom._interfaces.network import Network
from lmloom._interfaces.part import Part

# Costs are in steps of the model. None is timed, so a text always takes the same passes.
_OF_A_CHECK, _OF_READING_AGAIN = 0.3, 1.5
_OF_TRYING = 0.01  # for each token, while a drafter's guesses are too poor to check
_FIRST_TRIES, _MEMORY = 4.0, 0.9
# Shares of right guesses. The first check of a text also records a step, which takes about ten.
_WORTH_ASKING, _WORTH_RECORDING = 0.5, 0.75


class _Device(NamedTuple):
    token: float  # the cost of one more in a pass
    lengths: tuple[int, ...]  # of drafts. They are few, since each is a step to record.


_CPU, _ACCELERATOR = _Device(0.1, (3, 7)), _Device(0.01, (3, 7, 15))


class Drafter(Part):
    """Guesses the next tokens, for the model to check in one pass. Implement `draft`.

    A wrong guess costs time, and never changes the text.
    """

    kind = "drafter"

    cost: float = 0.02
    """About what it takes to guess a token, as a share of one step of the model."""

    def start(self, model: Network) -> "Drafter":
        """The drafter for one text, by default this. It may raise `LmloomError` for a model."""
        return self

    @abc.abstractmethod
    def draft(
        self, model: Network, ids: Sequence[int], hidden: Tensor, count: int
    ) -> Sequence[int]:
        """Up to `count` tokens that may come after `ids`, the whole text so far with any BOS.

        `hidden`, [width], is the hidden state from which the last of the `ids` was chosen.
        """


class Guesser:
    """A drafter at work on one text, and how often its guesses have come true of late.

    A guess counts whether or not it was checked, so a drafter can earn its way back for little.
    """

    def __init__(self, model: Network, drafter: Drafter, ids: Sequence[int]) -> None:
        self._model, self._drafter, self._ids = model, drafter.start(model), [*ids]
        self.cost, self.hidden = self._drafter.cost, torch.empty(0)
        self.error: Exception | None = None
        # A cheap drafter soon proves itself unchecked, and a costly one gets a chance at once.
        self._is_proven = self.cost > Drafter.cost
        first_rate = 0.7 if self._is_proven else 0.1
        self._hits, self._tries, self._waited = first_rate * _FIRST_TRIES, _FIRST_TRIES, 0
        self._open: Sequence[int] = ()
        self._was_right = False

    @property
    def rate(self) -> float:
        return self._hits / self._tries

    @property
    def is_worth_asking(self) -> bool:
        return self._is_proven and self.rate > _WORTH_ASKING

    @property
    def is_due(self) -> bool:
        """Whether it is time to try a guess that no pass will check."""
        is_on_a_streak = self._was_right and not self._is_proven
        return not self._open and (is_on_a_streak or self._waited * _OF_TRYING >= self.cost)

    def saw(self, symbol: int, hidden: Tensor) -> None:
        self._ids.append(symbol)
        self.hidden, self._waited = hidden, self._waited + 1
        self._was_right = is_hit = bool(self._open) and self._open[0] == symbol
        if self._open:
            self._hits, self._tries = _MEMORY * self._hits + is_hit, _MEMORY * self._tries + 1
            self._open = self._open[1:] if is_hit else ()
            self._is_proven |= self.rate > _WORTH_RECORDING

    def guess(self, count: int) -> Sequence[int]:
        try:
            self._open, self._waited = self._checked(count), 0
        except Exception as error:  # It fails its own request, and must not harm the others.
            self._open, self.error = (), error
        return self._open

    def _checked(self, count: int) -> list[int]:
        found = self._drafter.draft(self._model, tuple(self._ids), self.hidden, count)
        ids = found.tolist() if isinstance(found, Tensor) else [*(() if found is None else found)]
        size = self._model.tokenizer.size
        for symbol in ids[:count]:
            if not (isinstance(symbol, numbers.Integral) and 0 <= symbol < size):
                name = type(self._drafter).__name__
                raise LmloomError(f"{name} drafted {symbol!r}, which is none of the {size:,} ids")
        return [*map(int, ids[:count])]


def drafts_for(
    cache: KVCache,
    model: Network,
    guessers: Mapping[TokenSequence, Guesser],
    sequences: list[TokenSequence],
    room: int,
    rewinds: bool,
) -> dict[TokenSequence, Sequence[int]]:
    """Drafts of the length that promises the most tokens for its cost, which may be none at all."""
    own = {sequence: guessers[sequence] for sequence in sequences if sequence in guessers}
    device = _CPU if model.device.type == "cpu" else _ACCELERATOR
    token = device.token * len(sequences)

    def best(most: Mapping[TokenSequence, int], drafting: float) -> int:
        def speed(length: int) -> float:
            gained, misses = 0.0, float(len(sequences))
            for sequence, guesser in own.items():
                count = min(length, most[sequence])
                gained += sum([guesser.rate**place for place in range(1, count + 1)])
                misses -= guesser.rate**length if count == length else 0
            cost = _OF_A_CHECK + (token + drafting) * length
            cost += 0 if rewinds else _OF_READING_AGAIN * misses
            return (1 + gained / len(sequences)) / (1 + cost / max(token, 1))

        return max([(1.0, 0), *((speed(n), n) for n in device.lengths if n <= room)])[1]

    hopeful = any(guesser.is_worth_asking for guesser in own.values())
    length = hopeful and best({s: s.room for s in own}, sum([g.cost for g in own.values()]))
    asked = {s: guesser for s, guesser in own.items() if length or guesser.is_due}
    found = {s: guesser.guess(max(min(length, s.room), 1)) for s, guesser in asked.items()}
    length = length and best({sequence: len(ids) for sequence, ids in found.items()}, 0)
    if not (length and cache.can_check):
        return {}
    return {s: [*found.get(s, ()), *[0] * length][:length] for s in sequences}
