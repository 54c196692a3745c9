"""A tag for each word, and the entities that the tags mark, by the rules of the CoNLL scorer."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import regex
from numpy.typing import NDArray
from torch import Tensor

import lmloom
from lmloom_transfer.classification import by_label, rates, true_labels

# Raw text is cut into words much as treebanks cut it.
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]"
_CLITIC = r"(?i: s | re | ve | ll | d | m ) \b"
_WORDS = regex.compile(
    rf"""(?: \p{{Lu}}\. ){{2,}}                                              # U.S.
       | (?: Mrs? | Ms | Dr | Prof | St | Gen | Sen | Gov | Jr | Inc | Corp ) \.
       | (?<=\w) ['’] {_CLITIC}                                            # 's
       | {_LETTER}+ (?: (?: [-&] | \.(?!\p{{Lu}}) | (?<=\d) [,:/] (?=\d)     # e-mail, 1,000
                          | ['’] (?! {_CLITIC} ) ) {_LETTER}+ )*            # O'Neill
       | (?=\S) \X""",
    regex.VERBOSE | regex.VERSION1,
)

_ENTITY_TAG = re.compile(r"[BIMESLU]-.+|O")
_IMPOSSIBLE = -1e9  # finite, so that a sparse model still has a best path


@attrs.frozen
class Tagging(lmloom.Task):
    """Finds entities if the labels are like B-PER and O, and otherwise gives each word its tag.

    An entity is right only if its type and both ends are. `f1`, `precision` and `recall` are over
    all entities, as the CoNLL scorer and seqeval count them. `accuracy` is over words.
    """

    reader = "conll"

    well_formed: bool = lmloom.option(
        True, "Choose a sentence's tags together, so that each I-X follows a B-X or an I-X."
    )

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.head.outputs != "tags":
            yield f"it needs tags, and the head predicts {spec.head.outputs}"

    def metrics(self, spec: lmloom.Spec) -> Sequence[str]:
        return ["f1", "precision", "recall", "accuracy"] if _has_entities(spec) else ["accuracy"]

    def example(self, spec: lmloom.Spec, text: str | tuple[str, ...]) -> lmloom.Example:
        if not isinstance(text, str):
            raise lmloom.LmloomError("a tagger takes one text at a time, not a pair")
        return lmloom.Example(tuple(_WORDS.findall(text)))

    def tags(self, spec: lmloom.Spec, log_probs: Iterable[Tensor]) -> list[list[str]]:
        """The tags of each sentence, from its [words, labels]."""
        labels = spec.head.labels
        search = Viterbi(labels) if self.well_formed and _has_entities(spec) else None
        paths = (search(rows.numpy()) if search else rows.argmax(-1).tolist() for rows in log_probs)
        return [[labels[index] for index in path] for path in paths]

    def predict(
        self, model: lmloom.Model, inputs: Sequence[str | tuple[str, ...]]
    ) -> list[dict[str, Any]]:
        logits = model.label_logits([self.example(model.spec, text) for text in inputs])
        log_probs = (model.spec.projection.log_probs(z) if len(z) else z for z in logits)
        marked = entities if _has_entities(model.spec) else _single_words
        answers = []
        for text, tags in zip(map(str, inputs), self.tags(model.spec, log_probs), strict=True):
            words = list(_WORDS.finditer(text))
            spans = [
                (e.label, words[e.start].start(), words[e.stop - 1].end()) for e in marked(tags)
            ]
            found = [
                {"text": text[a:b], "label": label, "start": a, "end": b} for label, a, b in spans
            ]
            answers.append({"entities": found})
        return answers

    def figures(
        self, model: lmloom.Model, examples: Sequence[lmloom.Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        sides = self.tags(model.spec, log_probs), true_labels(model.spec, examples)
        right = [
            a == b for own, true in zip(*sides, strict=True) for a, b in zip(own, true, strict=True)
        ]
        figures = {"words": len(right), "accuracy": sum(right) / len(right)}
        marked = entities if _has_entities(model.spec) else _single_words
        found, true = (
            {
                (e.label, (number, e.start, e.stop))
                for number, tags in enumerate(side)
                for e in marked(tags)
            }
            for side in sides
        )
        overall = rates(len(found & true), len(found), len(true)) if marked is entities else {}
        return overall | figures | {"by_label": by_label(found, true)}


def _has_entities(spec: lmloom.Spec) -> bool:
    well_named = all(map(_ENTITY_TAG.fullmatch, spec.head.labels))
    return well_named and getattr(spec.data, "scheme", None) != "plain"


class Entity(NamedTuple):
    label: str
    start: int  # in words
    stop: int


def _goes_on(before: str, tag: str) -> bool:
    return before[0] in "BIM" and tag[0] in "IMEL" and before[2:] == tag[2:]


def entities(tags: Sequence[str]) -> list[Entity]:
    """An I that follows nothing of its type begins one."""
    found: list[Entity] = []
    for index, (before, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
        if _goes_on(before, tag):
            found[-1] = found[-1]._replace(stop=index + 1)
        elif tag != "O":
            found.append(Entity(tag[2:], index, index + 1))
    return found


def _single_words(tags: Sequence[str]) -> list[Entity]:
    return [Entity(tag, index, index + 1) for index, tag in enumerate(tags)]


class Viterbi:
    """Finds the likeliest tags among those in which an entity goes on only where it has begun."""

    def __init__(self, labels: Sequence[str]) -> None:
        def step(before: str, tag: str) -> float:
            return -np.inf if tag[0] in "IMEL" and not _goes_on(before, tag) else 0

        self.first = np.array([step("O", tag) for tag in labels])
        self.steps = np.array([[step(before, tag) for tag in labels] for before in labels])

    def __call__(self, log_probs: NDArray[np.floating]) -> list[int]:
        """`log_probs` is [words, labels]."""
        best, origins = self.first[None], []
        for row in np.maximum(log_probs, _IMPOSSIBLE, dtype=np.float64):
            origins.append(best.argmax(0))
            last = best.max(0) + row
            best = last[:, None] + self.steps
        path = [int(last.argmax())] if origins else []
        for origin in reversed(origins[1:]):
            path.append(int(origin[path[-1]]))
        return path[::-1]
