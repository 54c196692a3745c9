"""A narrow matrix serves only a part that calls its module. Any other part keeps it in float32.

Short passes show which matrices a part reads, writes, replaces or takes the type of. In them the
modules only pretend to use their matrices, which so cost no time and need not be in memory yet.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmloom._interfaces.batch import Layout
from lmloom._interfaces.reports import collecting
from lmloom._interfaces.state import tensors_in
from lmloom._model.narrow import candidates, held_at
from lmloom._model.network import Network
from lmloom._model.proofs import Probe
from lmloom._model.snapshot import restoring_modes

_ALIKE = {"device", "is_cpu", "is_cuda", "shape", "size", "ndim", "dim", "numel", "__len__"}
"""What is the same for a matrix at any width."""


def narrow(model: Network, width: str, *, frozen_only: bool = False) -> None:
    """Hold the matrices at that width. `frozen_only` is for a model that is to be trained."""
    modules = [m for _, m in candidates(model) if not (frozen_only and _matrix(m).requires_grad)]
    spared = functools.cache(lambda: {*used_directly(model, modules, training=frozen_only)})
    for module in modules:
        if (held := held_at(width, _matrix(module))) and module not in spared():
            held.give_to(module)


def used_directly(
    model: Network, modules: Collection[nn.Module], *, training: bool = False
) -> Iterator[nn.Module]:
    """The modules whose matrix a part uses without calling them. Give each its values at once.

    If the passes fail and no matrix is to blame, nothing is proven, and that is all of them.
    """
    kinds = {module: re.sub(r"\d+", "", name) for name, module in model.named_modules()}
    left = {*modules}
    while left:
        uses, failed = _Uses(left), False
        with uses.pretending(model), restoring_modes(model), Probe(model), uses:
            try:
                for mode in {False, training}:
                    _take_passes(model.train(mode))
            except Exception:
                failed = True
        if not (uses.direct or failed):
            return
        # An expert that no token reached is used as the others are.
        used = {kinds[module] for module in uses.direct}
        unreached = {module for module in left - uses.called if kinds[module] in used}
        found = uses.direct | unreached if uses.direct else left
        yield from found
        left = left - found


def _take_passes(model: Network) -> None:
    """Read a prompt and, in evaluation, the token after it."""
    time = min(model.spec.model.context // 2, 4) or 1
    ids = torch.arange(2 * time, device=model.device).view(2, time) % model.tokenizer.size
    with collecting(pass_on=None), torch.inference_mode(False):
        with torch.set_grad_enabled(model.training):
            hidden, state = model.advance(ids)
            if model.head.size:
                model.logits(hidden[:, -1])
        if state is not None and not model.training and time < model.spec.model.context:
            capacity = 2 * time if "capacity" in model.spec.encoder.honours else None
            with torch.no_grad():
                model.advance(ids[:, :1], state, Layout(capacity=capacity))


def _matrix(module: nn.Module) -> Tensor:
    return module._parameters["weight"]  # type: ignore[return-value]


class _Uses(TorchFunctionMode):
    """Notes which modules are `called`, and whose matrix gets a `direct` use by other code."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._owners = {id(_matrix(module)): module for module in modules}
        self.called: set[nn.Module] = set()
        self.direct: set[nn.Module] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(args, kwargs):
            if (module := self._owners.get(id(tensor))) is not None:
                name = (func.__self__ if func.__name__ == "__get__" else func).__name__
                is_frozen_anyway = name == "requires_grad" and not tensor.requires_grad
                if not (name in _ALIKE or is_frozen_anyway):
                    self.direct.add(module)
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def pretending(self, model: Network) -> Iterator[None]:
        product, model.head.linear = model.head.linear, _pretended
        for module in self._owners.values():
            vars(module)["forward"] = functools.partial(self._forward, module)
        try:
            yield
        finally:
            model.head.linear = product
            for module in self._owners.values():
                del vars(module)["forward"]

    def _forward(self, module: nn.Module, input: Tensor) -> Tensor:
        matrix = _matrix(module)
        is_own = self._owners.get(id(matrix)) is module  # `functional_call` swaps in another.
        (self.called if is_own else self.direct).add(module)
        if isinstance(module, nn.Embedding):
            return _pretended(input[..., None], range(module.embedding_dim))
        return _pretended(input, matrix)


def _pretended(x: Tensor, rows: Sized, bias: Tensor | None = None) -> Tensor:
    """A stand-in with the shape of a product with so many rows, whose gradient reaches `x`."""
    return (x[..., :1] + torch.arange(len(rows), device=x.device)).sin()
