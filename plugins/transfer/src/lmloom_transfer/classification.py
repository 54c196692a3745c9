"""One label for a text or a pair."""

import collections
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from torch import Tensor

import lmloom
from lmloom_transfer.matches import by_label, true_labels

_LARGEST_GRID = 100  # labels; past that, a confusion table has only the cells that are not 0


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
