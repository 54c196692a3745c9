"""From a spec to an untrained model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lmloom._api.loading import blank_model
from lmloom._api.migrations import read_spec
from lmloom._api.model import Model
from lmloom._api.planning import resolve_new
from lmloom._api.stopping import refuse_unless_able_to_stop
from lmloom._config.layers import SpecSource
from lmloom._config.spec import Spec
from lmloom._data.corpus import fingerprints
from lmloom._data.splits import Split
from lmloom._errors import LmloomError
from lmloom._model.adapting import adapt, initialise
from lmloom._model.narrow import SHARES, WIDTH
from lmloom._model.weights import WeightReader, fill_weights
from lmloom._runtime.devices import RNG_LOCK, seeded


def build(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    weights: WeightReader | None = None,
) -> Model:
    """An untrained model on the CPU. `[data]` is needed only to fit a tokenizer or a preset.

    `weights(name)` gives each tensor of its state dict, in place of fresh ones.
    """
    resolved, splits, base = resolve_new(read_spec(spec, overrides), training=False)
    if weights is None:
        with RNG_LOCK, seeded(resolved.seed, torch.device("cpu")):
            refuse_if_too_large(resolved)
            return new_model(resolved, splits, base)
    model = blank_model(resolved, fingerprints(splits), SHARES[WIDTH.get()])
    fill_weights(model, weights, "the weights", WIDTH.get())
    return model


def set_up(model: Model) -> None:
    """What only training needs of a model."""
    if not model.weights():
        raise LmloomError("the adapters leave nothing to train")
    weights = [weight.parameter for weight in model.weights()]
    nodes_made = torch._C._autograd._get_sequence_nr  # in autograd's graphs, by this thread
    nodes, versions = nodes_made(), [weight._version for weight in weights]
    model.spec.objective.set_up(model)
    trained = any(weight.grad is not None for weight in weights)
    if trained or (nodes < nodes_made() and versions != [weight._version for weight in weights]):
        raise LmloomError(
            f"{type(model.spec.objective).__name__}.set_up trains the model, which no step, count "
            "or checkpoint would cover. Train in a run of its own, and name that as model.from."
        )


def refuse_if_too_large(spec: Spec, copies: float = 2) -> None:
    """Refuse a model unless so many copies of it fit in memory: by default, with its gradients."""
    blank_model(spec, {}, copies=copies)


def new_model(
    spec: Spec, splits: Mapping[str, Split], base: Model | None, counts: Tensor | None = None
) -> Model:
    """With fresh weights, but for those of `base`. `counts` are those of the training targets."""
    model = Model(spec, fingerprints(splits))
    initialise(model)
    # A head that was trained without a bias would be upset by one.
    upsets = base and base.spec.head.outputs == spec.head.outputs and base.head.bias is None
    if counts is not None and not upsets:
        model.head.start_as_unigram(counts)
    adapt(model, base)
    if base and "train" in splits:
        refuse_unless_able_to_stop(model, splits["train"])
    return model
