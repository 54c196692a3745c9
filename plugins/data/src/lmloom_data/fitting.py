"""Fits an example to the limit: whole, in windows, cut if the spec says so, or not at all.

It works on the rows that any head gives, so a head need only say that it has `cut` one.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import attrs

import lmloom
from lmloom_data.documents import counted

_UNLIMITED = 2**40  # tokens
_MOST_PAIRINGS = 256  # of the windows of two long texts


@attrs.frozen
class Limit:
    """How long a row may be, and what becomes of an example that is longer."""

    tokens: int
    """The most tokens of an example, or of a prompt that the model is to answer."""

    setting: str
    """The key of the spec that `tokens` comes from."""

    too_long: str
    """The value of `data.too_long`."""

    window: int
    """The most targets in a row of running text."""

    @classmethod
    def of(cls, spec: lmloom.Spec, too_long: str | None = None) -> Self:
        """Find the limit of a spec. `too_long` stands in for the spec's own."""
        too_long = too_long or (spec.data.too_long if spec.data else "refuse")
        caps = {
            "model.context": spec.model.context,
            "data.max_length": spec.data and spec.data.max_length,
        }
        if too_long != "truncate":
            caps["train.window"] = spec.train.window
            if room := spec.objective.answer_tokens:
                closing = 1 if spec.model.end_prompt else 0
                caps["model.context"] = spec.model.context - room - closing
        tokens, setting = min((cap, name) for name, cap in caps.items() if cap)
        return cls(tokens, setting, too_long, spec.targets_in(spec.window))

    @classmethod
    def for_predicting(cls, spec: lmloom.Spec, too_long: str | None) -> Self:
        """Find the limit of an input that must get an answer, and so is never dropped."""
        limit = cls.of(spec, too_long)
        if limit.too_long not in ("refuse", "drop"):
            return limit
        if spec.head.takes == "tokens":  # It has no windows, so it gets the whole context.
            limit = attrs.evolve(limit, tokens=spec.model.context, setting="model.context")
        return attrs.evolve(limit, too_long="refuse")

    def refusal(
        self, place: str, lengths: Sequence[int], total: int, *, may_drop: bool = True
    ) -> lmloom.LmloomError:
        """Word the error for the excessive `lengths` of `total` examples, from `place` on."""
        lines = [
            f"{place}: this example has {lengths[0]:,} tokens, and {self.setting} leaves room for "
            f"{self.tokens:,}."
        ]
        if total > 1:
            lines.append(
                f"Too long: {len(lengths):,} of {counted(total, 'example')}. "
                f"The longest has {max(lengths):,} tokens."
            )
        if may_drop and self.too_long != "refuse":
            lines.append(f'So data.too_long = "{self.too_long}" leaves none. Raise {self.setting}.')
        elif self.too_long == "cut":
            lines.append(f"No cut keeps both its prompt and an answer. Raise {self.setting}.")
        else:
            choices = '"drop" or "cut"' if may_drop else '"cut"'
            lines.append(f"Raise {self.setting}, or set data.too_long to {choices}.")
        return lmloom.LmloomError("\n  ".join(lines))


class Fitted(NamedTuple):
    """The `rows` of an `example`, which lacks any turns that were cut.

    If it is too long, `excessive` has its whole length, and it has no rows unless they are cut.
    A text in windows has one row, which joins them. `windows` has the length, the prefix and the
    place of each.
    """

    example: lmloom.Example
    rows: Sequence[lmloom.Row]
    excessive: int = 0
    windows: Sequence[tuple[int, int, int]] = ()


@attrs.frozen
class Fitter:
    """Fits examples to the context of the `framing`, as `too_long` in `[data]` says."""

    head: lmloom.Head
    framing: lmloom.Framing
    too_long: str

    def fit(self, example: lmloom.Example, ids: list[list[int]]) -> Fitted:
        limit, rows = self.framing.context, self._rows(example, ids)
        if self._fits(rows) and _length(rows) < limit:
            return Fitted(example, rows)
        whole = [*self.head.rows(example, ids, attrs.evolve(self.framing, context=_UNLIMITED))]
        length = _length(whole)
        # A full row may have lost text without saying so, unless the head has windows of its own.
        in_windows = len(rows) > len(whole) or self.head.takes == "tags"
        if self._fits(rows) and _places(rows) >= _places(whole) and (in_windows or length <= limit):
            return Fitted(example, rows)
        if self.too_long == "truncate":
            return Fitted(example, rows, length)
        if self.framing.prompts_only and any(ids[1:]):  # The data's own answers need no room.
            return self.fit(example, [ids[0], *([] for _ in ids[1:])])
        if self.too_long == "cut":
            return self._cut(example, ids, rows, whole)
        if self.too_long == "refuse" and (windows := self._windows(example, ids, whole)):
            first, joined = windows[0], [symbol for row in windows for symbol in row.ids]
            plan = [(len(row.ids), row.prefix, row.places[0]) for row in windows]
            return Fitted(example, [first._replace(ids=joined)], windows=plan)
        return Fitted(example, [], length)

    def _rows(self, example: lmloom.Example, ids: list[list[int]]) -> list[lmloom.Row]:
        return [*self.head.rows(example, ids, self.framing)]

    def _fits(self, rows: Sequence[lmloom.Row]) -> bool:
        return _length(rows) <= self.framing.context and not any(row.cut for row in rows)

    def _windows(
        self, example: lmloom.Example, ids: list[list[int]], whole: list[lmloom.Row]
    ) -> list[lmloom.Row]:
        """Divide a text for a head with one answer to it. A pair's windows have some of both."""
        one_answer = self.head.pooled and [len(row.places) for row in whole] == [1]
        if not one_answer or self.head.takes == "tokens" or len(ids) not in (1, 2):
            return []
        sizes = [*map(len, ids)]
        space = self.framing.context - (len(whole[0].ids) - sum(sizes))
        if space < len(ids):
            return []
        shares = [space]
        if len(ids) == 2:
            shorter = min(sizes) if min(sizes) <= 3 * space // 4 else space // 2
            shares = [shorter, space - shorter]
            if sizes[0] > sizes[1]:
                shares.reverse()
        parts = [_evenly(text, share) for text, share in zip(ids, shares, strict=True)]
        counts = [len(windows) for windows in parts if len(windows) > 1]
        if len(counts) == 2 and math.prod(counts) > _MOST_PAIRINGS:
            return []
        rows = [row for texts in itertools.product(*parts) for row in self._rows(example, [*texts])]
        return rows if self._fits(rows) else []

    def _cut(
        self,
        example: lmloom.Example,
        ids: list[list[int]],
        rows: list[lmloom.Row],
        whole: list[lmloom.Row],
    ) -> Fitted:
        """Cut an example, or give it no rows if a question is lost or two answers become one."""
        if isinstance(example, lmloom.Conversation):
            example, rows = self._between_turns(example)
        elif self.head.takes == "tokens" and not self.framing.prompts_only:
            rows = self._without_ends(example, ids, whole)
        if _distinct(rows) < _distinct(whole) or _length(rows) > self.framing.context:
            rows = []
        return Fitted(example, [row._replace(cut=True) for row in rows], _length(whole))

    def _without_ends(
        self, example: lmloom.Example, ids: list[list[int]], whole: list[lmloom.Row]
    ) -> list[lmloom.Row]:
        """Cut the answers alone. An answer that has lost its end is not taught to stop there."""
        limit = self.framing.context
        if self.head.judges:
            prompt, *answers = ids
            space = max(map(len, answers), default=0) - (_length(whole) - limit)
            rows = self._rows(example, [prompt, *(answer[:space] for answer in answers)])
            return rows if space > 0 and self._fits(rows) else []
        kept = [bisect.bisect_left(row.places, limit) for row in whole]
        rows = [
            lmloom.Row(row.ids[:limit], row.places[:count], row.targets[:count], row.prefix)
            for row, count in zip(whole, kept, strict=True)
        ]
        return rows if all(kept) else []

    def _between_turns(
        self, talk: lmloom.Conversation
    ) -> tuple[lmloom.Conversation, list[lmloom.Row]]:
        """Cut a conversation's last rounds or, if only what follows it matters, its first."""
        messages, roles = talk.messages, [message["role"] for message in talk.messages]
        if talk.answers or self.framing.prompts_only:
            opening = len([*itertools.takewhile("system".__eq__, roles)])
            starts = [number for number, role in enumerate(roles) if role == "user"][::-1]
            options = [messages[:opening] + messages[start:] for start in starts]
        else:
            options = [messages[: n + 1] for n, role in enumerate(roles) if role == "assistant"]

        def rows_of(kept: tuple[dict[str, Any], ...]) -> list[lmloom.Row]:
            try:
                return self._rows(attrs.evolve(talk, messages=kept), [])
            except lmloom.LmloomError:  # So few turns may have nothing to learn from.
                return []

        fitting = bisect.bisect_left(options, True, key=lambda kept: not self._fits(rows_of(kept)))
        if not fitting:
            return talk, []
        return attrs.evolve(talk, messages=options[fitting - 1]), rows_of(options[fitting - 1])


def _length(rows: Sequence[lmloom.Row]) -> int:
    return max((len(row.ids) for row in rows), default=0)


def _places(rows: Sequence[lmloom.Row]) -> int:
    return sum(len(row.places) for row in rows)


def _distinct(rows: Sequence[lmloom.Row]) -> int:
    return len({repr((list(row.ids), list(row.targets))) for row in rows})


def _evenly(ids: list[int], most: int) -> list[list[int]]:
    """Divide ids into the fewest parts of up to `most`, whose sizes are as equal as can be."""
    count = max(math.ceil(len(ids) / max(most, 1)), 1)
    return [ids[len(ids) * part // count : len(ids) * (part + 1) // count] for part in range(count)]
