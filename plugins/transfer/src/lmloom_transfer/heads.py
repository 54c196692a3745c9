"""The heads that give a text its label and each word its tag, and the objectives for them."""

import bisect
import collections
import functools
import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import attrs
from torch import Tensor, nn

import lmloom

MOST_LABELS = 100_000

_NEEDLESS_END = re.compile(r"(?<=\d)\.0$|(?<=[^\W\d]{2})\.$")


@attrs.frozen(kw_only=True)
class Labels(lmloom.Head):
    """A logit for each label, once for a text or a pair of texts."""

    outputs, labelled = "labels", True
    implies = {}  # noqa: RUF012

    def fit(self, data: lmloom.ExampleData, examples: Sequence[lmloom.Example]) -> Self:
        return attrs.evolve(self, labels=self.labels or tuple(data.labels(_find_labels(examples))))

    def index(self, label: str) -> int | None:
        """A label is also found in any other of its usual spellings."""
        index = super().index(label)
        return self._plain_indices.get(_plain(label)) if index is None else index

    @functools.cached_property
    def _plain_indices(self) -> dict[str, int]:
        return {_plain(label): index for index, label in enumerate(self.labels)}

    def targets(self, example: lmloom.Example) -> Sequence[int]:
        ids = []
        for number, label in enumerate(example.targets):
            if (index := self.index(label)) is None:
                known = ", ".join(self.labels[:20]) + (" and more" if self.labels[20:] else "")
                advice = ". See data.rename and data.skip_labels." if self.pooled else ""
                problem = f'the model has no label "{label}", only {known}{advice}'
                raise lmloom.LmloomError(f"{example.place(number)}: {problem}")
            ids.append(index)
        return ids

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        if not self.labels:
            raise lmloom.LmloomError("head.labels: give them, or [data] to find them in")
        return super().build(blueprint)

    def inherit(
        self, base: lmloom.Head, fresh: Mapping[str, Tensor], trained: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        """Each label keeps its row of the matrix, by name."""
        if base.outputs != self.outputs:
            return fresh
        rows = [base.index(label) for label in self.labels]
        if new := [label for label, old in zip(self.labels, rows, strict=True) if old is None]:
            message = (
                f"model.from: its head lacks these labels, which start afresh: {', '.join(new)}"
            )
            warnings.warn(message, stacklevel=1)
        by_label = {name: fresh[name] for name in {"weight", "bias"} & {*fresh} & {*trained}}
        for name, (row, old) in itertools.product(by_label, enumerate(rows)):
            if old is not None:
                by_label[name][row] = trained[name][old]
        return {**trained, **by_label}


@attrs.frozen(kw_only=True)
class Tags(Labels):
    """A logit for each tag, once for each word: at its first piece, or if causal at its last.

    A long sentence takes several rows, which overlap, so that a word near the edge of one is read
    in the next.
    """

    outputs = takes = "tags"
    pooled = False

    def texts(self, example: lmloom.Example) -> Sequence[str] | None:
        fits = len(example.targets) in (0, len(example.texts))
        return [f" {word}" for word in example.texts] if fits else None

    def rows(
        self, example: lmloom.Example, ids: list[list[int]], framing: lmloom.Framing
    ) -> Iterator[lmloom.Row]:
        tokenizer, causal = framing.tokenizer, framing.causal
        space = max(framing.context - 1 - len(framing.end), 1)
        blank = tokenizer.eos if tokenizer.unknown is None else tokenizer.unknown
        words = [pieces[:space] or [blank] for pieces in ids]
        edges = [0, *itertools.accumulate(map(len, words))]
        tags, done = self.targets(example) or [-1] * len(words), 0
        while done < len(words):
            start = bisect.bisect_left(
                edges, max(edges[done] - space // 4, edges[done + 1] - space)
            )
            stop = until = bisect.bisect_right(edges, edges[start] + space) - 1
            if stop < len(words) and not causal:
                until = max(bisect.bisect_right(edges, edges[stop] - space // 4) - 1, done + 1)
            row = [tokenizer.bos, *itertools.chain(*words[start:stop]), *framing.end]
            reads = (edges[i + 1] if causal else edges[i] + 1 for i in range(done, until))
            yield lmloom.Row(row, [at - edges[start] for at in reads], tags[done:until], len(row))
            done = until


def _plain(label: str) -> str:
    """One spelling for "good", "Good", "good." and full-width letters, and for "1" and "1.0"."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    return _NEEDLESS_END.sub("", plain)


def _find_labels(examples: Iterable[lmloom.Example]) -> list[str]:
    """The labels of the examples in alphabetical order, each in its commonest spelling."""
    counts = collections.Counter(label for example in examples for label in example.targets)
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual = spellings.setdefault(_plain(label), label)
        if usual != label and label.isalpha() and len(label) == 1:  # Case may be all that it has.
            raise lmloom.LmloomError(
                f'"{label}" and "{usual}" could be one label or two. List head.labels, with one '
                "of them or with both."
            )
    if not 2 <= len(spellings) <= MOST_LABELS:
        raise lmloom.LmloomError(
            f"a head needs from 2 to {MOST_LABELS:,} labels, and data.train has "
            f"{len(spellings):,}. Check which of its columns is read as the label."
        )
    return sorted(spellings.values(), key=str.casefold)


@attrs.frozen
class Classification(lmloom.Objective):
    """The projection's loss on the label of each text or pair."""

    outputs = ("labels",)

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        return model.loss(batch.pick(model.encode(batch)), batch.pick(batch.targets))


@attrs.frozen
class Tagging(Classification):
    """The projection's loss on the tag of each word, however many pieces it has."""

    outputs = ("tags",)
