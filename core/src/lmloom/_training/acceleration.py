"""Other ways to run the passes that need gradients: compiled, or twice to save memory.

Each lasts for a block, and leaves the model as it was. Evaluation and generation are untouched, as
their shapes vary too much to compile.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lmloom._config.spec import training_window
from lmloom._interfaces.optimizer import Optimizer
from lmloom._model.network import Network
from lmloom._model.recomputation import recomputed
from lmloom._model.separable import layers_of
from lmloom._runtime.devices import true_float32
from lmloom._runtime.shards import is_distributed
from lmloom._training.compilation import Compiled, Method

# Parameters times tokens. On an H200, compiling takes half a minute and saves a third of each step,
# so it has paid for itself by half of this.
_WORTH_COMPILING = 1e16


@contextlib.contextmanager
def training_passes(model: Network, steps: int, *, alone: bool = True) -> Iterator[None]:
    """As `[train]` asks for them, with its `precision`, `compile` and `recompute`.

    The model is `alone` unless other processes train it too.
    """
    options = model.spec.train
    with contextlib.ExitStack() as stack:
        if options.precision == "float32":
            stack.enter_context(true_float32())
        if should_compile(model, steps):
            stack.enter_context(compiling(model))
        else:
            if alone and model.device.type == "cpu" and model.spec.optimizer:
                stack.enter_context(_sparse_gradients(model, model.spec.optimizer))
            if options.recompute:
                stack.enter_context(recomputing(model.encoder))
        yield


@contextlib.contextmanager
def _sparse_gradients(model: Network, optimizer: Optimizer) -> Iterator[None]:
    """They spare a CPU several passes over a large table in each step."""
    sparse = {w.parameter for w in model.weights() if w.sparse and optimizer.takes_sparse}
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    tables = [table for table in tables if not sparse.isdisjoint(table.parameters(recurse=False))]
    try:
        for table in tables:
            table.sparse = True
        yield
    finally:
        for table in tables:
            table.sparse = False


def should_compile(model: Network, steps: int) -> bool:
    """Unless the spec decides: on a GPU, for a long run whose batches all have one shape."""
    spec = model.spec
    if spec.train.compile != "auto":
        return bool(spec.train.compile)
    steady = (
        spec.data and spec.data.stream and not (spec.encoder.recurrent or spec.objective.masked)
    )
    parameters = sum(weight.parameter.numel() for weight in model.weights())
    work = parameters * steps * spec.train.rows * training_window(spec)
    return bool(steady) and model.device.type == "cuda" and work >= _WORTH_COMPILING


@contextlib.contextmanager
def compiling(model: Network) -> Iterator[None]:
    """All up to the hidden states is one graph, and the loss of a chunk another.

    Layers that are recomputed or sharded go one by one, which costs the host more time.
    """
    recompute, children = model.spec.train.recompute, dict(model.named_children())
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # float32 is by choice.
        if recompute or any(map(is_distributed, model.parameters())):
            for layer, name in _layers(model.encoder).items():
                wrap = functools.partial(_recomputed, layer, name) if recompute else None
                compiled = Compiled(layer.forward, {name: layer}, wrap)
                stack.enter_context(_with_gradients(layer, "forward", compiled))
        else:
            stack.enter_context(_with_gradients(model, "encode", Compiled(model.encode, children)))
        last = {name: child for name, child in children.items() if child in model._after_encoder}
        compiled = Compiled(model._summed_loss, last)
        stack.enter_context(_with_gradients(model, "_summed_loss", compiled))
        yield


@contextlib.contextmanager
def recomputing(encoder: nn.Module) -> Iterator[None]:
    """Activation checkpointing: a layer keeps its inputs alone, and runs again for its gradient."""
    with contextlib.ExitStack() as stack:
        for layer, name in _layers(encoder).items():
            twice = _recomputed(layer, name, layer.forward)
            stack.enter_context(_with_gradients(layer, "forward", twice))
        yield


def _recomputed(layer: nn.Module, name: str, forward: Method) -> Method:
    refusal = f"train.recompute: {name} cannot be run twice. Set train.recompute = false."

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return forward(*args, **kwargs)

    return lambda *args, **kwargs: recomputed(run, [layer], refusal, args, kwargs)


def _layers(encoder: nn.Module) -> dict[nn.Module, str]:
    """The encoder's `layers` or, if it has none, the whole. Each comes once, with its name."""
    names = {module: name for name, module in encoder.named_modules(prefix="encoder")}
    return {layer: names[layer] for layer in layers_of(encoder) or [encoder]}


@contextlib.contextmanager
def _with_gradients(owner: nn.Module, name: str, changed: Method) -> Iterator[None]:
    """`changed` stands in for a method in the passes that need gradients."""
    plain, outer = getattr(owner, name), vars(owner).get(name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (changed if torch.is_grad_enabled() else plain)(*args, **kwargs)

    setattr(owner, name, choose)
    try:
        yield
    finally:
        delattr(owner, name)
        if outer:  # An outer block had put it there.
            setattr(owner, name, outer)
