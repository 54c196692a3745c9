"""A tag for each word, and the entities that the tags mark."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import regex
from torch import Tensor

import lmloom
from lmloom_transfer.entities import Entity, Viterbi, are_entity_tags, entities
from lmloom_transfer.matches import by_label, rates, true_labels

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
        marked = entities if _has_entities(model.spec) else _each_word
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
        marked = entities if _has_entities(model.spec) else _each_word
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
    return are_entity_tags(spec.head.labels) and getattr(spec.data, "scheme", None) != "plain"


def _each_word(tags: Sequence[str]) -> list[Entity]:
    return [Entity(tag, index, index + 1) for index, tag in enumerate(tags)]
