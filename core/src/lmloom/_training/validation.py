"""The held-out metrics that a run is steered by, and early stopping."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from lmloom._inference.evaluation import Evaluation, OnProgress
from lmloom._interfaces.corpus import Tokenised
from lmloom._model.network import Network
from lmloom._runtime.distributed import World


@attrs.frozen
class Validation:
    """The validation data of a run, by its source."""

    sources: Mapping[str, Tokenised]

    @property
    def size(self) -> int:
        """The number of targets."""
        return sum(source.tokens for source in self.sources.values())

    def run(self, model: Network, on_progress: OnProgress, world: World) -> dict[str, Any]:
        task = model.spec.task
        if task and task.slow and model.spec.metric == "loss":
            task = None
        metrics = Evaluation(model, None, on_progress, world).figures(self.sources, task)
        return world.all_gather(metrics)[0]  # A task may sample, and all must agree on the best.

    def criterion(self, model: Network, metrics: Mapping[str, Any]) -> float:
        """The figure that picks the best checkpoint. Lower is better."""
        spec = model.spec
        return spec.objective.criterion(metrics) if spec.metric == "loss" else -metrics[spec.metric]


@attrs.define
class ValidationHistory:
    """The criterion of each validation, which picks the best checkpoint and stops a run early."""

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
