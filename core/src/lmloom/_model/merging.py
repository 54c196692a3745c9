"""A model without its adapters, be they merged or disabled, checked against the model itself."""

from collections.abc import Mapping, Sequence

import attrs
import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._interfaces.adapter import Adapter
from lmloom._model.narrow import Narrow
from lmloom._model.network import Network, inference
from lmloom._model.proofs import Probe
from lmloom._model.weights import HOLLOW, Uninitialised
from lmloom._runtime.devices import RNG_LOCK, default_modes, seeded


def merged_weights(model: Network, adapters: Sequence[Adapter]) -> dict[str, Tensor]:
    """The state dict, with each of those `adapters` merged that has a way to be."""
    weights, merged = dict(model.state_dict()), []
    for adapter in reversed(adapters):
        if (without := adapter.merged(weights)) is not None:
            weights = dict(without)
            merged.append(adapter)
    if merged and not HOLLOW.get():
        kept = tuple(own for own in model.spec.adapter if all(own is not other for other in merged))
        with RNG_LOCK, seeded(model.spec.seed, model.device), default_modes():
            fault = _fault(model, kept, weights)
        if fault:
            names = " and ".join(type(adapter).__name__ for adapter in merged)
            raise LmloomError(
                f"{names} cannot be merged into this model: {fault}. Keep the adapter, or train "
                "one that leaves out the layers which are tied or are no plain nn.Linear."
            )
    return weights


def apply_checked(adapter: Adapter, model: Network) -> None:
    """Apply an adapter. If it can be `disabled`, check that the model is still there beneath it."""
    if type(adapter).disabled is Adapter.disabled or HOLLOW.get():
        adapter.apply(model)
        return
    before = _outputs(model, tokens=8)
    adapter.apply(model)
    if block := adapter.disabled(model):
        with block:
            fault = _difference(before, _outputs(model, tokens=8), 1e-4)
        if fault:
            raise LmloomError(
                f"adapter: {type(adapter).__name__} cannot be applied to this model: {fault}, even "
                "with it disabled. A part may depend on the class of a layer that it wraps."
            )


def _fault(model: Network, kept: tuple[Adapter, ...], weights: Mapping[str, Tensor]) -> str | None:
    """How a twin with these weights differs from the model. It shares the float32 tensors."""
    with Uninitialised():
        twin = Network(attrs.evolve(model.spec, adapter=kept))
        for adapter in kept:
            adapter.apply(twin)
    own = twin.state_dict(keep_vars=True)
    for name in sorted(own.keys() ^ weights.keys()):
        return f"the result {'lacks' if name in own else 'has no place for'} {name}"
    for name, tensor in own.items():
        if isinstance(tensor, Tensor):
            if tensor.shape != weights[name].shape:
                return f"{name} would have another shape"
            tensor.data = weights[name].to("cpu", tensor.dtype)
    with torch.no_grad():  # It copies nothing, but modules get to hear of their new state.
        twin.load_state_dict(twin.state_dict())

    rounds = model.device.type == "cuda" and any(isinstance(m, Narrow) for m in model.modules())
    expected, found = _outputs(model, tokens=64), _outputs(twin.to(model.device), tokens=64)
    return _difference(expected, found, 3e-2 if rounds else 1e-4)


def _difference(expected: list[Tensor], found: list[Tensor], tolerance: float) -> str | None:
    for ours, theirs in zip(expected, found, strict=True):
        error = (theirs - ours).nan_to_num(0).norm() / ours.nan_to_num(0, 0, 0).norm()
        if error > tolerance or not theirs.isnan().equal(ours.isnan()):
            return f"its outputs would change by {error:.2%}"
    return None


def _outputs(model: Network, tokens: int) -> list[Tensor]:
    """The hidden states, and some logits if it has a head."""
    shape = 2, min(model.spec.model.context, tokens)
    ids = torch.randint(model.tokenizer.size, shape, generator=torch.Generator())
    with inference(model), Probe(model):
        hidden = model.advance(ids.to(model.device))[0]
        return [hidden, model.logits(hidden[0, -8:])] if model.head.size else [hidden]
