"""A narrow matrix serves only a part that calls its module. Any other part gets it in float32.

Short passes show which matrices a part reads, writes, differentiates or takes the type of. In them
the narrow modules only pretend to multiply, so that they cost little time and no memory.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmloom._interfaces.batch import Layout
from lmloom._interfaces.reports import collecting
from lmloom._interfaces.state import tensors_in
from lmloom._model.modes import restoring_modes
from lmloom._model.narrow import Narrow
from lmloom._model.network import Network
from lmloom._model.probing import undisturbed

_ALIKE = {"device", "is_cpu", "is_cuda", "shape", "size", "ndim", "dim", "numel", "__len__"}
"""What is the same for a matrix at any width."""


def widen_where_used(model: Network, *, training: bool = False) -> None:
    """If the passes fail and no matrix is to blame, nothing is proven, and none stays narrow."""
    while narrow := {m: name for name, m in model.named_modules() if isinstance(m, Narrow)}:
        uses, failed = _Uses(narrow), False
        with uses.pretending(), restoring_modes(model), undisturbed(model), uses:
            try:
                for mode in {False, training}:
                    _take_passes(model.train(mode))
            except Exception:
                failed = True
        if not (uses.direct or failed):
            return
        # An expert that no token reached is used as the others are.
        kinds = {_unnumbered(narrow[module]) for module in uses.direct}
        unreached = {m for m in narrow.keys() - uses.called if _unnumbered(narrow[m]) in kinds}
        for module in uses.direct | unreached or narrow:
            module.widen()


def _take_passes(model: Network) -> None:
    """A prompt and, in evaluation, the token after it."""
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


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


class _Uses(TorchFunctionMode):
    """Notes which modules are `called`, and whose matrix gets a `direct` use by other code."""

    def __init__(self, modules: Mapping[Narrow, str]) -> None:
        self._owners = {id(module.held): module for module in modules}
        self.called: set[Narrow] = set()
        self.direct: set[Narrow] = set()

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for tensor in tensors_in(args, kwargs):
            if (module := self._owners.get(id(tensor))) is not None:
                name = (func.__self__ if func.__name__ == "__get__" else func).__name__
                is_frozen_anyway = name == "requires_grad" and not module.was_trained
                if not (name in _ALIKE or is_frozen_anyway):
                    self.direct.add(module)
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def pretending(self) -> Iterator[None]:
        for module in self._owners.values():
            vars(module)["times"] = functools.partial(self._times, module)
            if isinstance(module, nn.Embedding):
                vars(module)["forward"] = functools.partial(self._look_up, module)
        try:
            yield
        finally:
            for module in self._owners.values():
                del vars(module)["times"]
                vars(module).pop("forward", None)

    def _times(self, module: Narrow, x: Tensor, bias: Tensor | None) -> Tensor:
        """It has the product's shape, and its gradient reaches `x`."""
        self.called.add(module)
        with torch._C.DisableTorchFunction():
            return x[..., :1] * module.held[:, 0].to(x.dtype).sign()

    def _look_up(self, module: Narrow, input: Tensor) -> Tensor:
        self.called.add(module)
        with torch._C.DisableTorchFunction():
            rows: Tensor = type(module).forward(module, input)
        return rows
