"""How long an example may be, and what becomes of one that is longer."""

from typing import NamedTuple, Self

import attrs
import numpy as np

from lmloom._config.spec import Spec, training_window
from lmloom._data.tokens import Ids, Tokens
from lmloom._errors import LmloomError, counted


@attrs.frozen
class Limit:
    """The most `tokens` in a row, the `setting` that they come from, and `data.too_long`."""

    tokens: int
    setting: str
    too_long: str

    @classmethod
    def of(cls, spec: Spec, too_long: str | None = None) -> Self:
        """`too_long` stands in for the spec's own."""
        too_long = too_long or (spec.data.too_long if spec.data else "refuse")
        caps = {
            "model.context": spec.model.context,
            "data.max_length": spec.data and spec.data.max_length,
        }
        if too_long != "legacy":
            caps["train.window"] = spec.train.window
            if room := spec.objective.answer_tokens:
                caps["model.context"] = spec.model.context - room - spec.model.end_prompt
        tokens, setting = min((cap, name) for name, cap in caps.items() if cap)
        return cls(tokens, setting, too_long)

    def refusal(
        self, place: str, lengths: Ids, total: int, *, may_drop: bool = True
    ) -> LmloomError:
        """For those of `total` examples that have these `lengths`. The first is at `place`."""
        lines = [
            f"{place}: this example has {lengths[0]:,} tokens, and {self.setting} leaves room for "
            f"{self.tokens:,}."
        ]
        if total > 1:
            lines.append(
                f"Too long: {len(lengths):,} of {counted(total, 'example')}. "
                f"The longest has {lengths.max():,} tokens."
            )
        if may_drop and self.too_long != "refuse":
            lines.append(f'So data.too_long = "{self.too_long}" leaves none. Raise {self.setting}.')
        elif self.too_long == "cut":
            lines.append(f"No cut keeps both its prompt and an answer. Raise {self.setting}.")
        else:
            choices = '"drop" or "cut"' if may_drop else '"cut"'
            lines.append(f"Raise {self.setting}, or set data.too_long to {choices}.")
        return LmloomError("\n  ".join(lines))


class Spans(NamedTuple):
    """The rows of some documents. Row i is `tokens[starts[i] : stops[i]]` of document `owners[i]`.

    `lost` is as `losses` gives it.
    """

    owners: Ids
    starts: Ids
    stops: Ids
    lost: dict[str, int]


def document_spans(text: Tokens, spec: Spec) -> Spans:
    """A long document is split, unless the spec says otherwise. A prompt cannot be split."""
    limit, edges = Limit.of(spec), text.edges()
    is_prompt = bool(spec.objective.answer_tokens) and limit.too_long != "legacy"
    most = limit.tokens if is_prompt else spec.targets_in(training_window(spec))
    owners, starts, stops = np.arange(len(edges) - 1), edges[:-1], edges[1:]
    long = np.flatnonzero((lengths := stops - starts) > most)

    if limit.too_long in ("cut", "legacy"):
        if is_prompt:  # The answer goes on from its end.
            return Spans(owners, np.maximum(starts, stops - most), stops, losses(cut=len(long)))
        return Spans(owners, starts, np.minimum(stops, starts + most), losses(cut=len(long)))
    if limit.too_long == "drop" and len(long) < len(owners):
        kept = lengths <= most
        return Spans(owners[kept], starts[kept], stops[kept], losses(dropped=len(long)))
    if len(long) and (is_prompt or limit.too_long == "drop"):
        opening = spec.tokenizer.decode(text[starts[long[0]] : stops[long[0]]][:40].tolist())
        raise limit.refusal(f"the document {opening[:40]!r}", lengths[long], len(owners))
    parts = -(-lengths // most)
    numbers = np.arange(parts.sum()) - np.repeat(np.cumsum(parts) - parts, parts)
    starts = np.repeat(starts, parts) + numbers * most
    stops = np.minimum(np.repeat(stops, parts), starts + most)
    return Spans(np.repeat(owners, parts), starts, stops, {})


def losses(dropped: int = 0, cut: int = 0) -> dict[str, int]:
    """The figures that say how many examples were not read whole, if any were not."""
    counts = {"dropped_examples": dropped, "cut_examples": cut}
    return {name: int(count) for name, count in counts.items() if count}
