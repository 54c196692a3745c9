"""What PPO and DPO ask of the model that they adjust, and the frozen model that it started as."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import lmloom

# Training compares its log-probabilities with others that are computed in float32.
FULL_PRECISION = {"train": {"precision": "float32"}}


def idle_regularizers(spec: lmloom.Spec) -> Iterator[str]:
    for regularizer in spec.regularizer:
        for method in ("retarget", "logit_penalty", "prediction_penalty"):
            if regularizer.overrides(method):
                name = lmloom.as_table(regularizer)["type"]
                yield f'"{name}" acts on the loss of a token, and this objective has none'


def unfit_policy(spec: lmloom.Spec) -> Iterator[str]:
    if spec.projection.has_own_loss:
        yield "a sparse projection can give an answer probability 0, which makes the KL infinite"
    if spec.model.bias and not spec.model.from_:
        yield "it adjusts a trained model. Name one with model.from."


class _Frozen(lmloom.Objective):
    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        raise NotImplementedError("the reference is never trained")


def reference(model: lmloom.Network) -> lmloom.Model:
    """The model before its first step, built again, so that a resumed run has the same one."""
    spec = model.spec
    parts = [
        "seed",
        "encoder",
        "projection",
        "regularizer",
        *["tokenizer"] * (not spec.model.from_),
    ]
    tables = {key: lmloom.as_table(getattr(spec, key)) for key in ("model", "head")}
    tables |= {key: getattr(spec, key) for key in parts} | {"objective": _Frozen()}
    with warnings.catch_warnings(action="ignore"):  # Building the model itself gave the same.
        return lmloom.build(tables).to(model.device).eval()


@contextlib.contextmanager
def without_noise(model: nn.Module) -> Iterator[None]:
    """Dropout would make the model that is scored differ from the one that sampled or started.

    torch's recurrent layers have none here, and on a GPU give gradients in training mode only.
    """
    quiet = [each for each in model.modules() if each.training and not isinstance(each, nn.RNNBase)]
    try:
        for module in quiet:
            module.training = False
        yield
    finally:
        for module in quiet:
            module.training = True


def spread(batch: lmloom.Batch, values: Tensor) -> Tensor:
    """The inverse of `batch.pick`: [batch, time], with 0 where nothing is scored."""
    zeros = torch.zeros_like(batch.ids, dtype=values.dtype)
    return zeros.masked_scatter(batch.scored_mask, values)
