"""What a model makes of examples: the logits of their labels, and held-out figures."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.pieces import utf8
from lmloom._errors import LmloomError
from lmloom._inference.evaluation import measure
from lmloom._inference.reach import batch_tokens
from lmloom._interfaces.task import Task
from lmloom._network.network import Network, inference

if TYPE_CHECKING:
    from lmloom._model import Model

Tick = Callable[[int], None]


def label_logits(model: Network, examples: ExampleSet, tick: Tick = lambda done: None) -> Tensor:
    """[targets, labels] on the CPU, in the order of the examples."""
    if not model.spec.head.labels:
        raise LmloomError("this model has no labels")
    found, done = [torch.empty(0, model.spec.classes)] * (len(examples.rows) + 1), 0
    with inference(model):
        for rows in examples.by_length(batch_tokens(model)):
            batch = examples.batch(rows).to(model.device)
            logits = model.logits(batch.pick(model.encode(batch))).cpu()
            for row, own in zip(rows, logits.split(batch.scored_mask.sum(1).tolist()), strict=True):
                found[row] = own
            tick(done := done + len(logits))
    return torch.cat(found)


def evaluate_examples(
    model: Model, examples: ExampleSet, task: Task | None, tick: Tick
) -> dict[str, Any]:
    labelled = bool(model.spec.head.labels)
    figures, log_probs = (_of_labels if labelled else _of_answers)(model, examples, tick)
    own = task.figures(model, examples.examples, log_probs) if task else {}
    return {"examples": len(examples.examples)} | own | figures


def _of_labels(
    model: Network, examples: ExampleSet, tick: Tick
) -> tuple[dict[str, Any], list[Tensor]]:
    projection, logits = model.spec.projection, label_logits(model, examples, tick)
    sums = {
        name: float(value) for name, value in projection.measure(logits, examples.targets).items()
    }
    figures = {"loss": sums["nats"] / len(logits)} | projection.figures(
        sums | {"rows": len(logits)}
    )
    return figures, list(projection.log_probs(logits).split(examples.counts))


def _of_answers(
    model: Network, examples: ExampleSet, tick: Tick
) -> tuple[dict[str, Any], list[Tensor]]:
    """Of an answer that was cut, the bytes and the words count as far as its tokens do."""
    answers = [
        model.tokenizer.decode(row.targets.tolist()) if row.cut else example.targets[0]
        for row, example in zip(examples.rows, examples.examples, strict=True)
    ]
    totals = {
        "tokens": len(examples),
        "bytes": max(sum(len(utf8(answer)) for answer in answers), 1),
        "words": sum(len(answer.split()) + 1 for answer in answers),
    }
    batches = map(examples.batch, examples.by_length(batch_tokens(model)))
    return measure(model, batches, totals, tick), []
