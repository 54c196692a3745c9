"""The task of any head that gives its own answers and figures."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_transfer.classification import Classification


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
