"""Weights that come from elsewhere: from a file, or from the model that a new one starts from."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmloom._errors import LmloomError
from lmloom._model.narrow import candidates, held_at
from lmloom._model.narrowing import used_directly
from lmloom._model.network import Network

WeightReader = Callable[[str], Tensor]

INITIALISERS = {"constant_", "fill_", "kaiming_uniform_", "normal_", "uniform_", "zero_"}
HOLLOW = contextvars.ContextVar("hollow", default=False)


class Uninitialised(TorchFunctionMode):
    """Parameters made under it are left unwritten, and cost neither time nor memory until read."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__ in INITIALISERS:
            return target
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Models are made and opened without keeping their weights, which another process sends."""
    token = HOLLOW.set(True)
    try:
        with Uninitialised():
            yield
    finally:
        HOLLOW.reset(token)


@torch.no_grad()
def fill_weights(
    model: nn.Module, read: WeightReader, origin: object, width: str = "float32"
) -> None:
    """One at a time and the largest first, so that little more than the model is ever in memory."""
    own, narrowed = model.state_dict(), {}
    modules = {} if width == "float32" else dict(candidates(model))
    for name in sorted(own, key=lambda name: -own[name].numel()):
        source, target = read(name), own[name]
        if source.shape != target.shape:
            shapes = f"{[*source.shape]}, expected {[*target.shape]}"
            raise LmloomError(f"{origin}: {name} has shape {shapes}")
        if name in modules and (held := held_at(width, source)):
            narrowed[modules[name]] = name, held
        elif not HOLLOW.get():
            target.copy_(source)
        del source
    model.load_state_dict(own)  # It copies nothing, but modules get to hear of their new state.
    for module in used_directly(cast(Network, model), [*narrowed]) if narrowed else ():
        name, _ = narrowed.pop(module)
        own[name].copy_(read(name))
        model.load_state_dict(own)
    for module, (_, held) in narrowed.items():
        held.give_to(module)


def load_pretrained(model: Network, base: Network, weights: Mapping[str, Tensor]) -> set[str]:
    """Give `model` those `weights` of `base` that it has a name for. Returns the other names."""
    ours, theirs = model.state_dict(), dict(weights)
    if base.spec.model.tie and "head.weight" in ours:
        theirs["head.weight"] = cast(Tensor, base.embedding.weight).detach()
    if model.objective is None or base.objective is None:  # One's own weights are no loss.
        theirs = {k: v for k, v in theirs.items() if not k.startswith("objective.")}
        theirs |= {k: v for k, v in ours.items() if k.startswith("objective.")}
    if not model.spec.objective.masked:
        theirs.pop("mask_embedding.weight", None)
    head = model.spec.head.inherit(base.spec.head, _of_head(ours), _of_head(theirs))
    theirs = {k: v for k, v in theirs.items() if not k.startswith("head.")}
    theirs |= {f"head.{name}": tensor for name, tensor in head.items()}
    shorter, longer = model.spec.model.context, base.spec.model.context

    def read(name: str) -> Tensor:
        tensor: Tensor = theirs.get(name, ours[name])
        by_position = (tensor.shape[:1], ours[name].shape[:1]) == ((longer,), (shorter,))
        return tensor[:shorter] if by_position else tensor

    origin = f"model.from = {model.spec.model.from_}"
    fill_weights(model, read, origin)
    for names, fate in (
        (ours.keys() - theirs.keys(), "it lacks these weights, which start afresh"),
        (theirs.keys() - ours.keys(), "these of its weights are not used"),
    ):
        if names and not HOLLOW.get():
            warnings.warn(f"{origin}: {fate}: {patterns(names)}", stacklevel=1)
    return ours.keys() - theirs.keys()


def _of_head(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix("head."): v for k, v in weights.items() if k.startswith("head.")}


def patterns(names: Iterable[str]) -> str:
    """The modules that hold the weights, with a star for the number of a layer."""
    modules = (name.split(".")[:4] for name in names)
    starred = {".".join("*" if step.isdecimal() else step for step in each) for each in modules}
    return ", ".join(sorted(starred))
