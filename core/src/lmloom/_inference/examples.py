"""What a model makes of examples: the logits of their labels, and held-out figures."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.pieces import utf8
from lmloom._errors import LmloomError
from lmloom._inference.evaluation import measure
from lmloom._inference.reach import batch_tokens, refuse_if_labelled
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.objective import Objective
from lmloom._interfaces.task import Task
from lmloom._network.network import Network, inference
from lmloom._spec.schema import Spec
from lmloom._team import ALONE, Team

if TYPE_CHECKING:
    from lmloom._model import Model

Tick = Callable[[int], None]

_FEW_LABELS, _LOGITS = 100, 2**21


def label_logits(
    model: Network, examples: ExampleSet, tick: Tick = lambda done: None, team: Team = ALONE
) -> Tensor:
    """[targets, labels] on the CPU, in the order of the examples."""
    if not model.spec.head.judges:
        raise LmloomError("this model has no labels")
    found = _by_row(model, examples, lambda b: model.logits(b.pick(model.encode(b))), tick, team)
    return torch.cat([torch.empty(0, model.spec.classes), *found])


def asks_objective(spec: Spec) -> bool:
    """Whether held-out examples go through the objective. Labels do if it has its own figures."""
    return not spec.head.labels or type(spec.objective).figures is not Objective.figures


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
) -> tuple[dict[str, Any], Sequence[Tensor]]:
    projection, answers = model.spec.projection, _Answers(model, examples, tick, team)
    totals: dict[str, float] = collections.defaultdict(float, rows=len(examples))
    for logits, targets in answers.blocks(examples.targets):
        for name, value in projection.measure(logits, targets).items():
            totals[name] += float(value)
    figures = {"loss": totals["nats"] / len(examples)} | projection.figures(totals)
    if asks_objective(model.spec):
        texts = [text for example in examples.examples for text in example.texts]
        figures |= _measured(model, examples, texts, lambda done: None, team)
    return figures, answers


class _Answers(Sequence[Tensor]):
    """Each example's log-probabilities, [targets, labels], which never exist all at once.

    It keeps the logits, or with many labels the hidden states from which it makes them again.
    """

    def __init__(self, model: Network, examples: ExampleSet, tick: Tick, team: Team) -> None:
        self.model, self.edges = model, [0, *itertools.accumulate(examples.counts)]
        self.many = model.spec.classes > max(model.spec.encoder.output_width, _FEW_LABELS)
        self.size, self.block = max(_LOGITS // model.spec.classes, 1), (0, torch.empty(0))
        if self.many:
            hidden = _by_row(model, examples, lambda b: b.pick(model.encode(b)), tick, team)
            self.rows = torch.cat(hidden)
        else:
            self.rows = label_logits(model, examples, tick, team)

    def blocks(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for rows, own in zip(self.rows.split(self.size), targets.split(self.size), strict=True):
            yield self._logits(rows), own

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[each] for each in chosen]
        start, stop = self.edges[chosen : chosen + 2]
        if not self.block[0] <= start <= stop <= self.block[0] + len(self.block[1]):
            logits = self._logits(self.rows[start : max(stop, start + self.size)])
            self.block = start, self.model.spec.projection.log_probs(logits)
        first, log_probs = self.block
        return log_probs[start - first : stop - first]

    def _logits(self, rows: Tensor) -> Tensor:
        with inference(self.model):
            return self.model.logits(rows.to(self.model.device)).cpu() if self.many else rows


def _of_answers(
    model: Network, examples: ExampleSet, tick: Tick, team: Team
) -> tuple[dict[str, Any], Sequence[Tensor]]:
    """Of an answer that was cut, the bytes and the words count as far as its tokens do."""
    whole = (answer for example in examples.examples for answer in example.targets)
    answers = [
        model.tokenizer.decode(row.targets.tolist()) if row.cut else answer
        for row, answer in zip(examples.rows, whole, strict=True)
    ]
    return _measured(model, examples, answers, tick, team), []


def _measured(
    model: Network, examples: ExampleSet, texts: Sequence[str], tick: Tick, team: Team
) -> dict[str, Any]:
    totals = {
        "tokens": len(examples),
        "bytes": max(sum(len(utf8(text)) for text in texts), 1),
        "words": sum(len(text.split()) + 1 for text in texts),
    }
    batches = map(examples.batch, examples.by_length(batch_tokens(model)))
    return measure(model, batches, totals, tick, team=team)
