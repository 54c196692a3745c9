"""One label for a text or a pair, or a head's own answers; and precision, recall and F1."""

import collections
import statistics
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom

_LARGEST_GRID = 100  # labels; past that, a confusion table has only the cells that are not 0

Claims = Set[tuple[str, Hashable]]
"""Labels, each with whatever it is said of."""


@attrs.frozen
class Classification(lmloom.Task):
    """Gives each text or pair its likeliest label. On one line, a tab separates a pair.

    `f1` is the mean over the labels that are true or predicted. A row of `confusion` is a true
    label, and a column a predicted one.
    """

    reader = "table"

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.head.outputs != "labels":
            yield f"it needs labels, and the head predicts {spec.head.outputs}"

    def metrics(self, spec: lmloom.Spec) -> Sequence[str]:
        return "accuracy", "f1"

    def example(self, spec: lmloom.Spec, text: str | tuple[str, ...]) -> lmloom.Example:
        """One text or a pair. A model that was not trained here takes either."""
        paired = getattr(spec.data, "paired", None)
        if isinstance(text, str):
            text = (text,) if paired is False or not text.strip() else tuple(text.split("\t"))
        if paired and len(text) != 2 and "".join(text).strip():
            raise lmloom.LmloomError(
                "this model labels a pair of texts: two arguments, or two with a tab between them. "
                f"It got {str(text)[:70]}"
            )
        if paired is False and len(text) != 1:
            raise lmloom.LmloomError("this model labels one text at a time, not a pair")
        return lmloom.Example(tuple(part.strip() for part in text))

    def predict(
        self, model: lmloom.Model, inputs: Sequence[str | tuple[str, ...]]
    ) -> list[dict[str, Any]]:
        labels, answers = model.spec.head.labels, []
        for logits in model.label_logits([self.example(model.spec, text) for text in inputs]):
            (chances,) = model.spec.projection.log_probs(logits).exp()
            probabilities = dict(zip(labels, chances.tolist(), strict=True))
            answers.append({"label": labels[chances.argmax()], "probabilities": probabilities})
        return answers

    def figures(
        self, model: lmloom.Model, examples: Sequence[lmloom.Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        labels = model.spec.head.labels
        true = [label for (label,) in true_labels(model.spec, examples)]
        found = [labels[row.argmax()] for row in log_probs]
        per_label = by_label(
            *({(label, i) for i, label in enumerate(side)} for side in (found, true))
        )
        counts = collections.Counter(zip(true, found, strict=True))
        columns = per_label if len(per_label) <= _LARGEST_GRID else {}
        grid = {a: dict.fromkeys(columns, 0) for a in per_label}
        for (row, column), count in counts.items():
            grid[row][column] = count
        return {
            "accuracy": sum(counts[label, label] for label in labels) / len(true),
            "f1": statistics.fmean(rates["f1"] for rates in per_label.values()),
            "by_label": per_label,
            "confusion": grid,
        }


@attrs.frozen
class Outputs(Classification):
    """Leaves the answers and the figures to the head. On one line, a tab separates a pair."""

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.head.takes == "tokens":
            yield f'a head of "{spec.head.outputs}" has no answers of its own'

    def metrics(self, spec: lmloom.Spec) -> Sequence[str]:
        return spec.head.metrics or ["loss"]

    def example(self, spec: lmloom.Spec, text: str | tuple[str, ...]) -> lmloom.Example:
        if spec.head.takes == "tags" and isinstance(text, str):
            return lmloom.Example(tuple(text.split()))
        return super().example(spec, text)

    def predict(
        self, model: lmloom.Model, inputs: Sequence[str | tuple[str, ...]]
    ) -> list[dict[str, Any]]:
        head, log_probs = model.spec.head, model.spec.projection.log_probs
        logits = model.label_logits([self.example(model.spec, text) for text in inputs])
        return [head.answer(rows if head.has_own_loss else log_probs(rows)) for rows in logits]

    def figures(
        self, model: lmloom.Model, examples: Sequence[lmloom.Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        head = model.spec.head
        targets = torch.tensor([target for example in examples for target in head.targets(example)])
        return head.figures(torch.cat([*log_probs]), targets)


def rates(right: int, found: int, true: int) -> dict[str, Any]:
    return {
        "f1": 2 * right / max(found + true, 1),
        "precision": right / max(found, 1),
        "recall": right / max(true, 1),
        "support": true,
    }


def by_label(found: Claims, true: Claims) -> dict[str, dict[str, Any]]:
    """The rates of each label that was found or is true."""
    counts = [collections.Counter(label for label, _ in c) for c in (found & true, found, true)]
    return {label: rates(*(c[label] for c in counts)) for label in sorted(counts[1] | counts[2])}


def true_labels(spec: lmloom.Spec, examples: Iterable[lmloom.Example]) -> list[Sequence[str]]:
    """Each example's targets, as the model spells them."""
    head = spec.head
    return [
        [head.labels[head.index(label) or 0] for label in example.targets] for example in examples
    ]
