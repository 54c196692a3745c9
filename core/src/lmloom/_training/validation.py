"""The figures that a run is steered by."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.tokens import Tokens
from lmloom._inference.evaluation import evaluate
from lmloom._inference.examples import evaluate_examples
from lmloom._inference.reach import plan_sweep
from lmloom._network.network import Network
from lmloom._spec.schema import Spec
from lmloom._team import Team

if TYPE_CHECKING:
    from lmloom._model import Model


def validate(
    model: Network, data: Tokens | ExampleSet, tick: Callable[[int], None], team: Team
) -> dict[str, Any]:
    if isinstance(data, Tokens):
        return evaluate(model, data, plan_sweep(model), tick, team=team)
    task = model.spec.task
    skipped = task and task.slow and model.spec.metric == "loss"
    figures = evaluate_examples(cast("Model", model), data, None if skipped else task, tick, team)
    return team.gathered(figures)[0]  # A task may sample, and all must agree on the best.


def criterion(spec: Spec, figures: Mapping[str, Any]) -> float:
    """Lower is better."""
    return spec.objective.criterion(figures) if spec.metric == "loss" else -figures[spec.metric]
