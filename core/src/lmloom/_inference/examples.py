"""What a model makes of examples: its outputs for each, and held-out metrics."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import attrs
import torch
from torch import Tensor

from lmloom._config.spec import Spec
from lmloom._data.chunks import utf8
from lmloom._data.datasets import ExampleDataset
from lmloom._data.lengths import Limit
from lmloom._data.rows import Framer
from lmloom._data.spool import spooled
from lmloom._inference.context import batch_tokens
from lmloom._inference.evaluation import OnProgress, measure, quiet
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.conversation import ChatTemplate
from lmloom._interfaces.example import Example
from lmloom._interfaces.head import Framing
from lmloom._interfaces.objective import Objective
from lmloom._interfaces.task import Task
from lmloom._model.network import Network, inference
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._runtime.distributed import SINGLE_PROCESS, World

_FEW_OUTPUTS, _LOGITS = 100, 2**21


def chat_template() -> ChatTemplate:
    return cast(ChatTemplate, catalog().find("chat_template", DEFAULT).load()())


def framer_of(spec: Spec, limit: Limit | None = None) -> Framer:
    limit = limit or Limit.of(spec)
    framing = Framing(
        tokenizer=spec.tokenizer,
        context=limit.tokens,
        causal=spec.encoder.direction == "causal",
        end_prompt=spec.model.end_prompt,
        _template=chat_template() if catalog().matches("chat_template", DEFAULT) else None,
        _prompts=spec.objective.answers is None and spec.objective.needs_prepare,
    )
    return Framer(spec.head, framing, limit)


def dataset_for(
    spec: Spec, examples: Sequence[Example], *, may_drop: bool = True
) -> ExampleDataset:
    return ExampleDataset(examples, framer_of(spec), may_drop=may_drop)


def dataset_to_judge(spec: Spec, inputs: Sequence[Example], too_long: str | None) -> ExampleDataset:
    """Each input needs its answer, so none is dropped. One that has no windows gets the context."""
    limit = Limit.of(spec, too_long)
    if limit.too_long in ("refuse", "drop"):
        limit = attrs.evolve(limit, too_long="refuse")
        if spec.head.takes == "tokens":
            limit = Limit(spec.model.context, "model.context", "refuse")
    return ExampleDataset(inputs, framer_of(spec, limit), may_drop=False)


def annotate(model: Network, dataset: ExampleDataset, on_progress: OnProgress = quiet) -> None:
    def noted() -> Iterator[Tensor]:
        for done, notes in enumerate(model.spec.objective.annotate(model, dataset.examples), 1):
            yield notes.clone()  # A view would take all of its storage along.
            on_progress(done)

    dataset.notes = spooled(noted(), block=1)


def map_targets(
    model: Network,
    dataset: ExampleDataset,
    function: Callable[[Batch], Tensor],
    on_progress: OnProgress = quiet,
    world: World = SINGLE_PROCESS,
) -> Tensor:
    """`function` gives a value for each scored position. They come back in order, on the CPU."""
    found: dict[int, Tensor] = {}
    done = 0
    with inference(model):
        for items in list(dataset.by_length(batch_tokens(model)))[world.rank :: world.size]:
            values = function((batch := dataset.batch(items)).to(model.device)).cpu()
            counts = batch.scored_mask.sum(1).tolist()
            found.update(zip(dataset.rows_of(items), values.split(counts), strict=True))
            on_progress(done := done + world.size * len(values))
    found = {row: values for share in world.all_gather(found) for row, values in share.items()}
    return torch.cat([found[row] for row in sorted(found)]) if found else torch.empty(0)


def asks_objective(model: Network) -> bool:
    """Answers are measured by the objective. Other targets are only if it has its own figures."""
    spec = model.spec
    return spec.head.takes == "tokens" or type(spec.objective).figures is not Objective.figures


def evaluate_examples(
    model: Any,
    dataset: ExampleDataset,
    task: Task | None,
    on_progress: OnProgress,
    world: World = SINGLE_PROCESS,
) -> dict[str, Any]:
    """`model` is a `Network`, and for a `task` a `Model`."""
    metrics: dict[str, Any] = {}
    outputs: Sequence[Tensor] = []
    if model.spec.head.takes != "tokens":
        outputs = _Outputs(model, dataset, on_progress, world)
        metrics, on_progress = outputs.metrics(dataset.targets), quiet
    if asks_objective(model):
        batches = map(dataset.batch, dataset.by_length(batch_tokens(model)))
        metrics |= measure(model, batches, _totals(model, dataset), on_progress, world=world)
    own = task.figures(model, dataset.examples, outputs) if task else {}
    return {"examples": len(dataset.examples)} | dataset.lost | own | metrics


def _totals(model: Network, dataset: ExampleDataset) -> dict[str, int]:
    """Of the answers, where one that was cut counts as far as its tokens do, or of the texts."""
    answers, cut = model.spec.head.takes == "tokens", set(dataset.cut_rows.tolist())
    texts = (
        text for each in dataset.examples for text in (each.targets if answers else each.texts)
    )
    size = words = 0
    for number, text in enumerate(texts):
        if answers and number in cut:
            text = model.tokenizer.decode(dataset.row(number).targets.tolist())
        size, words = size + len(utf8(text)), words + len(text.split()) + 1
    return {"tokens": dataset.tokens, "bytes": max(size, 1), "words": words}


class _Outputs(Sequence[Tensor]):
    """Each example's [targets, size] for a task, which never exist all at once.

    It keeps the logits or, if there are many, the hidden states from which it makes them again.
    """

    def __init__(
        self, model: Network, dataset: ExampleDataset, on_progress: OnProgress, world: World
    ) -> None:
        self.model, self.edges = model, [0, *itertools.accumulate(dataset.counts)]
        self.many = model.head.size > max(model.spec.encoder.output_width, _FEW_OUTPUTS)
        self.rows_at_once, self.block = max(_LOGITS // model.head.size, 1), (0, torch.empty(0))

        def kept(batch: Batch) -> Tensor:
            hidden = batch.pick(model.encode(batch))
            return hidden if self.many else model.logits(hidden)

        self.rows = map_targets(model, dataset, kept, on_progress, world)

    def metrics(self, targets: Tensor) -> dict[str, Any]:
        head, projection = self.model.spec.head, self.model.spec.projection
        if head.has_own_loss:
            total = sum(float(head.loss(*block).sum()) for block in self._blocks(targets))
            return {"loss": total / len(targets)}
        totals: dict[str, float] = collections.defaultdict(float, rows=len(targets))
        for block in self._blocks(targets):
            for name, value in projection.measure(*block).items():
                totals[name] += float(value)
        return {"loss": totals["nats"] / len(targets)} | projection.figures(totals)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[each] for each in chosen]
        start, stop = self.edges[chosen : chosen + 2]
        if not self.block[0] <= start <= stop <= self.block[0] + len(self.block[1]):
            spec, rows = self.model.spec, self.rows[start : max(stop, start + self.rows_at_once)]
            logits = self._logits(rows)
            self.block = (
                start,
                logits if spec.head.has_own_loss else spec.projection.log_probs(logits),
            )
        first, outputs = self.block
        return outputs[start - first : stop - first]

    def _blocks(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        logits = map(self._logits, self.rows.split(self.rows_at_once))
        return zip(logits, targets.split(self.rows_at_once), strict=True)

    def _logits(self, rows: Tensor) -> Tensor:
        with inference(self.model):
            return self.model.logits(rows.to(self.model.device)).cpu() if self.many else rows
