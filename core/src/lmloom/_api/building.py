"""From a spec to an untrained model."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lmloom._api.loading import blank_model
from lmloom._api.migrations import read_spec
from lmloom._api.model import Model
from lmloom._api.planning import resolve_new
from lmloom._config.layers import SpecSource
from lmloom._data.default_parts import chat_template
from lmloom._errors import LmloomError
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.corpus import Corpus
from lmloom._interfaces.spec import Spec
from lmloom._model.narrow import SHARES, WIDTH
from lmloom._model.weights import HOLLOW, WeightReader, adapt, fill_weights, initialise
from lmloom._runtime.devices import RNG_LOCK, seeded

# In SmolLM2-135M, a row that was never trained lies 0.02 from its nearest neighbour, in units of
# the usual row's distance from the mean. Tuning for chat makes that 0.2, and a word has 0.9.
_ALIKE = 0.08
_SAMPLE = 4096  # rows


def build(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    weights: WeightReader | None = None,
) -> Model:
    """An untrained model on the CPU. `[data]` is needed only to fit a tokenizer or a preset.

    `weights(name)` gives each tensor of its state dict, in place of fresh ones.
    """
    resolved, corpus, base = resolve_new(read_spec(spec, overrides), training=False)
    if weights is None:
        with RNG_LOCK, seeded(resolved.seed, torch.device("cpu")):
            refuse_if_too_large(resolved)
            return new_model(resolved, corpus, base)
    model = blank_model(resolved, corpus.fingerprints() if corpus else {}, SHARES[WIDTH.get()])
    fill_weights(model, weights, "the weights", WIDTH.get())
    return model


def set_up(model: Model) -> None:
    """Get what only training needs of a model, such as its objective's teacher."""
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
    spec: Spec, corpus: Corpus | None, base: Model | None, counts: NDArray[Any] | None = None
) -> Model:
    """Make a model with fresh weights but for those of `base`, given the targets' `counts`."""
    model = Model(spec, corpus.fingerprints() if corpus else {})
    initialise(model)
    # A head that was trained without a bias would be upset by one.
    upsets = base and base.spec.head.outputs == spec.head.outputs and base.head.bias is None
    if counts is not None and not upsets:
        model.head.start_as_unigram(torch.tensor(counts))
    adapt(model, base)
    if base and corpus:
        _refuse_unless_able_to_stop(model, corpus)
    return model


def _refuse_unless_able_to_stop(model: Model, corpus: Corpus) -> None:
    """A frozen output matrix can predict the end of a turn only if it has learned to already."""
    spec, tokenizer = model.spec, model.tokenizer
    if HOLLOW.get() or spec.head.outputs != "tokens":
        return
    matrix = model.output_matrix
    if matrix.requires_grad or not isinstance(next(iter(corpus.examples()), None), Conversation):
        return
    ending = chat_template().ending(tokenizer)
    if _is_untrained(matrix, ending):
        name = next((k for k, i in tokenizer.special_ids.items() if i == ending), ending)
        advice = (
            "Set embeddings = true in the LoRA's table, or start from the model's chat version."
            if spec.model.freeze is None
            else "Leave out model.freeze, or set model.tie = false."
        )
        raise LmloomError(
            f"the tuned model would never stop: its template ends a turn with {name}, which "
            f"model.from was never trained to predict, and the output matrix is frozen. {advice}"
        )


def _is_untrained(matrix: Tensor, symbol: int) -> bool:
    """Tokens that never came got the same gradients. So the row is another's, the mean or zero."""
    row, sample = matrix[symbol], matrix[:: max(len(matrix) // _SAMPLE, 1)]
    distances = torch.cdist(row[None], matrix, compute_mode="donot_use_mm_for_euclid_dist")[0]
    distances[symbol] = min(row.norm(), (row - matrix.mean(0)).norm())
    return bool(distances.min() < _ALIKE * (sample - sample.mean(0)).norm(dim=1).median())
