"""Held-out metrics of text and of examples, with every target scored exactly once."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._inference.windows import Passage, SlidingWindows, sliding_windows
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.corpus import Tokenised
from lmloom._interfaces.head import Task
from lmloom._interfaces.network import Network
from lmloom._interfaces.objective import Objective, perplexity
from lmloom._model.network import inference
from lmloom._runtime.distributed import SINGLE_PROCESS, World

OnProgress = Callable[[int], None]
"""Hears how many targets are done."""

_FEW_OUTPUTS, _LOGITS = 100, 2**21


def quiet(done: int) -> None:
    pass


def count_targets(sources: Mapping[str, Tokenised]) -> int:
    return sum(source.tokens for source in sources.values())


def asks_objective(model: Network) -> bool:
    """Whether the objective measures held-out data: always tokens, and else if it has figures."""
    spec = model.spec
    return spec.head.takes == "tokens" or type(spec.objective).figures is not Objective.figures


def annotate(model: Network, data: Tokenised, on_progress: OnProgress = quiet) -> None:
    """Give the examples the objective's notes, such as what a teacher says of each."""

    def noted() -> Iterator[Tensor]:
        for done, notes in enumerate(model.spec.objective.annotate(model, data.examples), 1):
            yield notes.clone()  # A view would take all of its storage along.
            on_progress(done)

    if data.examples:
        data.annotate(noted())


class Evaluation:
    """Passes of a model over tokenised data. The processes of a `world` share the batches out."""

    def __init__(
        self,
        model: Network,
        windows: SlidingWindows | None = None,
        on_progress: OnProgress = quiet,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self.model, self.windows = model, windows or sliding_windows(model)
        self.on_progress, self.world, self.done = on_progress, world, 0

    def figures(
        self, sources: Mapping[str, Tokenised], task: Task | None, *, pseudo: bool = False
    ) -> dict[str, Any]:
        """Gather the data's counts and the figures of the task, the head and the objective.

        Those of a mixture are of all its text, whatever the weights. A task needs a `Model`.
        """
        if pseudo and not self.model.spec.objective.masked:
            raise LmloomError(
                "only a masked model has a pseudo-perplexity. This one has a true one."
            )
        first = next(iter(sources.values()))  # Examples have only one source.
        metrics: dict[str, Any] = {}
        outputs: Sequence[Tensor] = []
        if self.model.spec.head.takes != "tokens":
            outputs = _Outputs(self, first)
            metrics, self.on_progress = outputs.metrics(), quiet
        if asks_objective(self.model):
            sums = {name: self._sums(data, pseudo) for name, data in sources.items()}
            metrics |= self._metrics(_added(sums.values()))
            if "" not in sources:
                metrics["by_source"] = {name: self._metrics(own) for name, own in sums.items()}
        if task and first.examples:
            metrics = task.figures(self.model, first.examples, outputs) | metrics
        return _added(data.counts for data in sources.values()) | metrics

    def by_example(
        self, data: Tokenised, function: Callable[[Batch], Tensor]
    ) -> tuple[Tensor, Tensor, list[int]]:
        """Apply a `function` that gives a value for each scored position of a batch.

        Returns the values and their targets in order, on the CPU, and how many each example has.
        """
        found: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        with inference(self.model):
            for batch in self._own_batches(data):
                sizes = batch.scored_mask.sum(1).tolist()
                values = function(batch.to(self.model.device)).cpu().split(sizes)
                targets = batch.pick(batch.targets).split(sizes)
                owners, starts = batch.extras["owner"].tolist(), batch.extras["start"].tolist()
                for row, size in enumerate(sizes):
                    if size:
                        found[owners[row], starts[row]] = values[row], targets[row]
        found = dict(itertools.chain(*(share.items() for share in self.world.all_gather(found))))
        counts = [0] * len(data.examples)
        for (owner, _), (own, _) in found.items():
            counts[owner] += len(own)
        if not found:
            return torch.empty(0), torch.empty(0), counts
        values, targets = zip(*(found[place] for place in sorted(found)), strict=True)
        return torch.cat(values), torch.cat(targets), counts

    def _own_batches(self, data: Tokenised) -> Iterator[Batch]:
        """Each batch goes to one process, and those that carry a state on all to the same."""

        def windows(texts: Iterable[Any]) -> Iterator[Batch]:
            given = itertools.chain([data.given], itertools.repeat(0))
            return self.windows.batches(map(Passage, texts, given))

        for number, batch in enumerate(data.batches(windows, self.windows.batch_tokens)):
            if self.world.rank == (0 if batch.carry else number % self.world.size):
                yield batch
            self.done += int(batch.scored_mask.sum())
            self.on_progress(self.done)

    def _sums(self, data: Tokenised, pseudo: bool) -> dict[str, Any]:
        """The data's totals, and the objective's sums over it in full precision."""
        model, objective = self.model, self.model.spec.objective
        sums: dict[str, Any] = {}
        with inference(model):
            for batch in self._own_batches(data):
                batch = batch.to(model.device)
                measured = dict(objective.measure(model, batch))
                if pseudo:
                    own = batch.pick(batch.targets) != model.tokenizer.eos
                    nats = -objective.token_log_probs(model, batch)[own].sum()
                    measured |= {"pseudo_nats": nats, "pseudo_tokens": own.sum()}
                plain = {
                    name: value if isinstance(value, list) else float(value)
                    for name, value in measured.items()
                }
                sums = _added([sums, plain])
        return {**data.totals(), **_added(self.world.all_gather(sums))}

    def _metrics(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        spec = self.model.spec
        metrics = spec.objective.figures(sums)
        if spec.objective.upper_bound:
            metrics["upper_bound"] = True
        if "pseudo_nats" in sums:
            nats = sums["pseudo_nats"] / max(sums["pseudo_tokens"], 1)
            metrics["pseudo_perplexity"] = perplexity(nats)
        if "rows" in sums:
            metrics |= spec.projection.figures(sums)
        if "unknown_tokens" in sums:
            metrics["unknown_tokens"] = sums["unknown_tokens"]
        return metrics


def _added(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up numbers and join lists, name by name."""
    sums: dict[str, Any] = {}
    for table in tables:
        for name, value in table.items():
            sums[name] = sums[name] + value if name in sums else value
    return sums


class _Outputs(Sequence[Tensor]):
    """Each example's [targets, size] for a task, which never exist all at once.

    It keeps the logits or, if there are many, the hidden states from which it makes them again.
    """

    def __init__(self, evaluation: Evaluation, data: Tokenised) -> None:
        self.model = model = evaluation.model
        self.many = model.head.size > max(model.spec.encoder.output_width, _FEW_OUTPUTS)
        self.rows_at_once = max(_LOGITS // model.head.size, 1)
        self.first, self.block = 0, torch.empty(0)  # The latest outputs start at row `first`.

        def kept(batch: Batch) -> Tensor:
            hidden = batch.pick(model.encode(batch))
            return hidden if self.many else model.logits(hidden)

        self.rows, self.targets, counts = evaluation.by_example(data, kept)
        self.edges = [0, *itertools.accumulate(counts)]

    def metrics(self) -> dict[str, Any]:
        """The head's loss, and the projection's figures."""
        head, projection, count = self.model.spec.head, self.model.spec.projection, len(self.rows)
        logits = map(self._logits, self.rows.split(self.rows_at_once))
        blocks = zip(logits, self.targets.split(self.rows_at_once), strict=True)
        if head.has_own_loss:
            return {"loss": sum(float(head.loss(*block).sum()) for block in blocks) / count}
        measured = (projection.measure(*block) for block in blocks)
        totals = _added({name: float(sums[name]) for name in sums} for sums in measured)
        totals["rows"] = count
        return {"loss": totals["nats"] / count} | projection.figures(totals)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        start, stop = self.edges[chosen : chosen + 2]
        if not self.first <= start <= stop <= self.first + len(self.block):
            spec, rows = self.model.spec, self.rows[start : max(stop, start + self.rows_at_once)]
            self.first, self.block = start, self._logits(rows)
            if not spec.head.has_own_loss:
                self.block = spec.projection.log_probs(self.block)
        return self.block[start - self.first : stop - self.first]

    def _logits(self, rows: Tensor) -> Tensor:
        with inference(self.model):
            return self.model.logits(rows.to(self.model.device)).cpu() if self.many else rows
