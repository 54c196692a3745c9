"""What these objectives ask of the model that they adjust, and the model that it started as."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import lmloom

# Training compares its log-probabilities with others that are computed in float32.
FULL_PRECISION: dict[str, dict[str, object]] = {"train": {"precision": "float32"}}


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


@attrs.frozen
class _Frozen(lmloom.Objective):
    """It builds what the `original` does, so that each weight gets the same random numbers."""

    original: Any

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module | None:
        module: nn.Module | None = self.original.build(blueprint)
        return module

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        raise NotImplementedError("the reference is never trained")


class Reference:
    """The model before its first step: itself with its adapters off, if it can be, or a second."""

    def __init__(self, model: lmloom.Network) -> None:
        self._second = None if _is_all_in_adapters(model) else reference(model)

    @contextlib.contextmanager
    def of(self, model: Any) -> Iterator[lmloom.Model]:
        with contextlib.ExitStack() as stack:
            for adapter in () if self._second else model.spec.adapter:
                stack.enter_context(adapter.disabled(model) or contextlib.nullcontext())
            start = self._second.to(model.device) if self._second else model
            stack.enter_context(lmloom.inference(start))
            yield start


def _is_all_in_adapters(model: lmloom.Network) -> bool:
    """Whether disabling the adapters gives the starting model.

    It does not if one has learned in an earlier run, nor in shards, which cannot be probed.
    """
    spec = model.spec
    adapters = [adapter for adapter in spec.adapter if adapter.lasting]
    if (
        not adapters
        or (spec.train.parallel and spec.train.parallel.scatters)
        or not all(a.disabled(model) for a in adapters)
    ):
        return False
    start = spec.model.from_
    earlier = (
        lmloom.read_run(start)["spec"].get("adapter", ()) if start and not start.parts[0] else ()
    )
    if {table["type"] for table in earlier} & {lmloom.as_table(a)["type"] for a in adapters}:
        return False
    return _training_changes_nothing_else(model)


def _training_changes_nothing_else(model: lmloom.Network) -> bool:
    """No buffer may learn, and with the adapters off no weight that is trained may matter."""
    buffers = {name for name, _ in model.named_buffers() if not name.startswith("objective.")}
    if buffers & model.state_dict().keys():
        return False
    generator = torch.Generator().manual_seed(0)
    shape = 1, min(model.spec.model.context, 8)
    ids = torch.randint(model.tokenizer.size, shape, generator=generator).to(model.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lmloom.inference(model))
        for adapter in model.spec.adapter:
            stack.enter_context(adapter.disabled(model) or contextlib.nullcontext())
        before = model.logits(model.advance(ids)[0][0])
        for weight in (w.parameter.data for w in model.weights()):
            stack.callback(weight.copy_, weight.clone())
            weight += 0.1 * torch.randn(weight.shape, generator=generator).to(weight)
        return torch.allclose(model.logits(model.advance(ids)[0][0]), before, 1e-4, 1e-4)


def reference(model: lmloom.Network) -> lmloom.Model:
    """The model before its first step, built again, so that a resumed run has the same one."""
    spec, start = model.spec, model.spec.model.from_
    parts = ["seed", "encoder", "projection", "regularizer", "head", "adapter"]
    if not start:
        parts.append("tokenizer")
    # Unlike their spellings, these know which weights were meant, and need no plugin.
    objects = {"from": start, "embedding": spec.model.embedding}
    tables = {"model": lmloom.as_table(spec.model) | objects}
    tables |= {key: getattr(spec, key) for key in parts} | {"objective": _Frozen(spec.objective)}
    with warnings.catch_warnings(action="ignore"):  # Building the model itself gave the same.
        second = lmloom.build(tables).to(model.device).eval()
    # These say how long an example may be, which has to be the same for both.
    second.spec = attrs.evolve(second.spec, data=spec.data, train=spec.train)
    return second


@contextlib.contextmanager
def without_noise(model: nn.Module) -> Iterator[None]:
    """Dropout would make the model that is scored differ from the one that sampled or started.

    torch's recurrent layers have none here, and on a GPU give gradients in training mode only.
    """
    recurrent = [m for m in model.modules() if m.training and isinstance(m, nn.RNNBase)]
    gradients = torch.is_grad_enabled()
    with lmloom.inference(model), torch.set_grad_enabled(gradients):
        for module in recurrent:
            module.train()
        yield


def spread(batch: lmloom.Batch, values: Tensor) -> Tensor:
    """The inverse of `batch.pick`: [batch, time], with 0 where nothing is scored."""
    # The gradient of `masked_scatter` would make the host wait for a GPU.
    places = torch.arange(batch.ids.numel(), device=values.device).view(batch.ids.shape)
    zeros = values.new_zeros(places.numel())
    return zeros.index_copy(0, batch.pick(places), values).view_as(places)
