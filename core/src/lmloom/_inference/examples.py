"""What a model makes of examples: the logits of their labels, and held-out figures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.pieces import utf8
from lmloom._errors import LmloomError
from lmloom._inference.evaluation import measure
from lmloom._inference.reach import batch_tokens, refuse_if_labelled
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.task import Task
from lmloom._network.network import Network, inference
from lmloom._team import ALONE, Team

if TYPE_CHECKING:
    from lmloom._model import Model

Tick = Callable[[int], None]


def label_logits(
    model: Network, examples: ExampleSet, tick: Tick = lambda done: None, team: Team = ALONE
) -> Tensor:
    """[targets, labels] on the CPU, in the order of the examples."""
    if not model.spec.head.judges:
        raise LmloomError("this model has no labels")
    found = _by_row(model, examples, lambda b: model.logits(b.pick(model.encode(b))), tick, team)
    return torch.cat([torch.empty(0, model.spec.classes), *found])


def answer_log_probs(model: Network, examples: ExampleSet) -> Tensor:
    refuse_if_labelled(model)
    function = functools.partial(model.spec.objective.token_log_probs, model)
    return torch.cat([torch.empty(0), *_by_row(model, examples, function, lambda done: None)])


def _by_row(
    model: Network,
    examples: ExampleSet,
    function: Callable[[Batch], Tensor],
    tick: Tick,
    team: Team = ALONE,
) -> list[Tensor]:
    """`function` gives a value for each scored position of a batch."""
    found: dict[int, Tensor] = {}
    done = 0
    with inference(model):
        for items in list(examples.by_length(batch_tokens(model)))[team.rank :: team.size]:
            values = function((batch := examples.batch(items)).to(model.device)).cpu()
            counts = batch.scored_mask.sum(1).tolist()
            found.update(zip(examples.rows_of(items), values.split(counts), strict=True))
            tick(done := done + team.size * len(values))
    found = {row: values for share in team.gathered(found) for row, values in share.items()}
    return [found[row] for row in sorted(found)]


def evaluate_examples(
    model: Model, examples: ExampleSet, task: Task | None, tick: Tick, team: Team = ALONE
) -> dict[str, Any]:
    labelled = bool(model.spec.head.labels)
    figures, log_probs = (_of_labels if labelled else _of_answers)(model, examples, tick, team)
    own = task.figures(model, examples.examples, log_probs) if task else {}
    return {"examples": len(examples.examples)} | own | figures


def _of_labels(
    model: Network, examples: ExampleSet, tick: Tick, team: Team
) -> tuple[dict[str, Any], list[Tensor]]:
    projection, logits = model.spec.projection, label_logits(model, examples, tick, team)
    sums = projection.measure(logits, examples.targets)
    totals = {name: float(value) for name, value in sums.items()} | {"rows": len(logits)}
    figures = {"loss": totals["nats"] / len(logits)} | projection.figures(totals)
    return figures, list(projection.log_probs(logits).split(examples.counts))


def _of_answers(
    model: Network, examples: ExampleSet, tick: Tick, team: Team
) -> tuple[dict[str, Any], list[Tensor]]:
    """Of an answer that was cut, the bytes and the words count as far as its tokens do."""
    whole = (answer for example in examples.examples for answer in example.targets)
    answers = [
        model.tokenizer.decode(row.targets.tolist()) if row.cut else answer
        for row, answer in zip(examples.rows, whole, strict=True)
    ]
    totals = {
        "tokens": len(examples),
        "bytes": max(sum(len(utf8(answer)) for answer in answers), 1),
        "words": sum(len(answer.split()) + 1 for answer in answers),
    }
    batches = map(examples.batch, examples.by_length(batch_tokens(model)))
    return measure(model, batches, totals, tick, team=team), []
