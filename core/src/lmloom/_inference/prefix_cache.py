"""The states after earlier texts, so that a prompt which begins with one reads only the rest.

A recurrent state or a sliding window cannot be cut back to an earlier token. So every state is kept
whole, under exactly the tokens that it has read, and the least recently used is dropped first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lmloom._inference.kv_cache import KVCache
from lmloom._inference.sequences import TokenSequence
from lmloom._interfaces.batch import tensors_in

_FEWEST = 3  # states: a request's reusable start, its whole prompt, and its end
_MOST = 1024
_PREFILL = 2  # tokens. A prefill of one would be mistaken for a decoding step.


class _Entry(NamedTuple):
    sequence: TokenSequence
    size: int  # in bytes


class PrefixCache:
    """It holds at most `budget` bytes, or the states of one request if they are more."""

    def __init__(self, cache: KVCache, budget: int) -> None:
        self._cache, self.budget = cache, budget
        self._entries: dict[tuple[int, ...], _Entry] = {}  # the latest last

    def keep(self, ids: Sequence[int], sequence: TokenSequence) -> None:
        """Keep a copy of a sequence that has read just these ids."""
        if sequence.state is None or not self._cache.can_resume or self._touch(key := tuple(ids)):
            return
        own = self._cache.copy(sequence)
        assert own.output
        size = sum(tensor.nbytes for tensor in tensors_in((own.state, own.output.logits)))
        self._entries[key] = _Entry(own, size)
        total = sum(entry.size for entry in self._entries.values())
        while len(self._entries) > (_FEWEST if total > self.budget else _MOST):
            total -= self._entries.pop(next(iter(self._entries))).size

    def resume(self, ids: list[int], prompt: TokenSequence, reusable: int) -> int:
        """Give a prompt the longest state that suits it, and return the tokens that this saves.

        The state after its first `reusable` tokens is kept, unless it starts from beyond them.
        """
        if not self._cache.can_resume:
            return 0
        if prompt.output:  # An equal prompt has it already.
            return prompt.skipped + prompt.cached
        known = self._longest(tuple(ids))
        start = ids[: min(reusable, len(ids) - _PREFILL) if reusable < len(ids) else 0]
        self._touch(tuple(start))
        is_new = len(start) >= len(known) + _PREFILL
        if not (known or is_new):
            return 0
        earlier = self._entries[known].sequence if self._touch(known) else None
        saved = earlier.skipped + earlier.cached if earlier else 0
        if is_new:
            head = TokenSequence(start, min(prompt.prompt_length, len(start)))
            if earlier:
                head.follow(earlier)
            self._cache.read([head])
            self.keep(start, earlier := head)
        assert earlier
        prompt.follow(earlier)
        return saved

    def _longest(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """The longest kept text that is `ids`, or that they go on from by a prefill."""
        if ids in self._entries:
            return ids
        most = len(ids) - _PREFILL
        likely = (k for k in self._entries if len(k) <= most and k[-1] == ids[len(k) - 1])
        return max((key for key in likely if key == ids[: len(key)]), key=len, default=())

    def _touch(self, key: tuple[int, ...]) -> bool:
        """Make an entry the latest, if it is there."""
        if key in self._entries:
            self._entries[key] = self._entries.pop(key)
        return key in self._entries
