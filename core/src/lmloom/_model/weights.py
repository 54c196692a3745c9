"""Models whose weights come from elsewhere: making them blank, and filling them in."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """Read the weights one at a time, largest first, so that little but the model is in memory."""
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
