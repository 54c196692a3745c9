"""One text that a model reads on in, and may go back in."""

from collections.abc import Sequence

import attrs
from torch import Tensor

from lmloom._inference.kv_cache import KVCache
from lmloom._inference.sequences import TokenSequence
from lmloom._inference.windows import half_window
from lmloom._interfaces.network import Network

_STEPS = 2  # So few new tokens are read one at a time, in steps that the kernels replay.
_ROOM = 2**20  # tokens that a text may yet grow by


class Reader:
    """Gives a model's logits after any text, and reads only what that adds to the last one.

    It suits a text that grows and is cut back a little, as that of a drafter does.
    """

    def __init__(self, model: Network) -> None:
        self._model, self._cache = model, KVCache(model)
        self._latest: tuple[list[int], TokenSequence] | None = None
        self._kept: tuple[list[int], TokenSequence] | None = None

    def logits(self, ids: Sequence[int], *, keep: bool = False) -> Tensor:
        """Those of the next token, [vocabulary]. With `keep`, later texts will begin with this."""
        ids, cache = [*ids], self._cache
        sequence = self._nearest(ids)
        new = ids[sequence.skipped + len(sequence.window) :]
        for symbol in new:
            if sequence.unread and len(new) <= _STEPS:
                cache.read([sequence])
            sequence = sequence.then(symbol, _ROOM)
        logits = cache.logits([sequence])[0]
        self._latest = ids, sequence
        if keep and sequence.state is not None and self._position(sequence) is None:
            self._kept = ids, cache.copy(sequence)
        return logits

    def _nearest(self, ids: list[int]) -> TokenSequence:
        """A sequence whose text these begin with."""
        if self._latest and self._cache.can_resume:
            text, latest = self._latest
            if ids[: len(text)] == text:
                return latest
            pairs = enumerate(zip(text, ids[:-1], strict=False))
            shared = next((n for n, (a, b) in pairs if a != b), min(len(text), len(ids) - 1))
            cached, context = shared - latest.skipped, self._model.spec.model.context
            least = context - half_window(self._model) if latest.skipped else 0  # or it slides back
            if (
                cached > 0
                and len(ids) - latest.skipped > least
                and self._position(latest) is not None
            ):
                window = latest.window[:cached]
                return attrs.evolve(latest, window=window, cached=cached, overshot=True)
        fresh = TokenSequence(ids, 0, _ROOM)
        if self._kept and self._cache.can_resume and ids[: len(self._kept[0])] == self._kept[0]:
            fresh.window = self._kept[0]
            fresh.follow(self._kept[1])
        return fresh

    def _position(self, sequence: TokenSequence) -> Tensor | None:
        return None if sequence.state is None else self._model.position_in(sequence.state)
