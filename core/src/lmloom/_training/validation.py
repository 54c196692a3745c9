"""The held-out metrics that a run is steered by, and early stopping."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from lmloom._data.corpus import RunningText, size_of
from lmloom._data.datasets import ExampleDataset
from lmloom._inference.context import sliding_windows
from lmloom._inference.evaluation import OnProgress, evaluate_text
from lmloom._inference.examples import evaluate_examples
from lmloom._model.network import Network
from lmloom._runtime.distributed import World


@attrs.frozen
class Validation:
    data: RunningText | ExampleDataset

    @property
    def size(self) -> int:
        """In targets."""
        return self.data.tokens if isinstance(self.data, ExampleDataset) else size_of(self.data)

    def run(self, model: Network, on_progress: OnProgress, world: World) -> dict[str, Any]:
        if not isinstance(self.data, ExampleDataset):
            return evaluate_text(model, self.data, sliding_windows(model), on_progress, world=world)
        task = model.spec.task
        skipped = task and task.slow and model.spec.metric == "loss"
        metrics = evaluate_examples(model, self.data, None if skipped else task, on_progress, world)
        return world.all_gather(metrics)[0]  # A task may sample, and all must agree on the best.

    def criterion(self, model: Network, metrics: Mapping[str, Any]) -> float:
        """Lower is better."""
        spec = model.spec
        return spec.objective.criterion(metrics) if spec.metric == "loss" else -metrics[spec.metric]


@attrs.define
class ValidationHistory:
    """`losses` has the criterion of each. They pick the best checkpoint, and stop a run early."""

    patience: int | None
    losses: list[float] = attrs.Factory(list)
    last_step: int = 0

    def is_best(self, step: int) -> bool:
        return self.last_step == step > 0 and self._since_best == 0

    @property
    def is_exhausted(self) -> bool:
        return self._since_best >= (self.patience or math.inf)

    @property
    def _since_best(self) -> int:
        """While every loss is infinite, or there is none, the newest counts as best."""
        lowest = min(self.losses, default=math.inf)
        return 0 if lowest == math.inf else len(self.losses) - 1 - self.losses.index(lowest)
