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

if TYPE_CHECKING:
    from lmloom._model import Model


def validate(
    model: Network, data: Tokens | ExampleSet, tick: Callable[[int], None]
) -> dict[str, Any]:
    if isinstance(data, Tokens):
        return evaluate(model, data, plan_sweep(model), tick)
    task = model.spec.task
    skipped = task and task.slow and model.spec.metric == "loss"
    return evaluate_examples(cast("Model", model), data, None if skipped else task, tick)


def criterion(spec: Spec, figures: Mapping[str, Any]) -> float:
    """Lower is better."""
    return spec.objective.criterion(figures) if spec.metric == "loss" else -figures[spec.metric]
