"""Other ways to run the passes that need gradients: compiled, or twice to save memory.

Each lasts for a block, and leaves the model as it was. Evaluation and generation are untouched, as
their shapes vary too much to compile.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lmloom._config.spec import training_window
from lmloom._interfaces.optimizer import Optimizer
from lmloom._model.modes import Modes, modes_of, restoring_modes, set_modes
from lmloom._model.network import Network
from lmloom._model.separable import layers_of
from lmloom._runtime.devices import true_float32
from lmloom._runtime.shards import is_distributed

Method = Callable[..., Any]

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
        elif alone and model.device.type == "cpu" and model.spec.optimizer:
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
    by_layer = model.spec.train.recompute or any(map(is_distributed, model.parameters()))
    owners, name = (_layers(model.encoder), "forward") if by_layer else ({model}, "encode")
    with (
        warnings.catch_warnings(),
        _with_gradients(owners, name, _compiled),
        _with_gradients([model], "_summed_loss", _compiled),
    ):
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # float32 is by choice.
        yield


@contextlib.contextmanager
def recomputing(encoder: nn.Module) -> Iterator[None]:
    """Activation checkpointing: a layer keeps its inputs alone, and runs again for its gradient."""
    with contextlib.ExitStack() as stack:
        for layer in _layers(encoder):
            twice = functools.partial(_checkpointed, layer)
            stack.enter_context(_with_gradients([layer], "forward", twice))
        yield


def _layers(encoder: nn.Module) -> set[nn.Module]:
    """The encoder's `layers` or, if it has none, the whole."""
    return set(layers_of(encoder)) or {encoder}


@contextlib.contextmanager
def _with_gradients(
    owners: Iterable[nn.Module], name: str, change: Callable[[Method], Method]
) -> Iterator[None]:
    def choose(plain: Method, changed: Method, *args: Any, **kwargs: Any) -> Any:
        return (changed if torch.is_grad_enabled() else plain)(*args, **kwargs)

    before = {owner: vars(owner).get(name) for owner in owners}
    for owner in before:
        plain = getattr(owner, name)
        setattr(owner, name, functools.partial(choose, plain, change(plain)))
    try:
        yield
    finally:
        for owner, method in before.items():
            delattr(owner, name)
            if method:  # An outer block had put it there.
                setattr(owner, name, method)


def _compiled(plain: Method) -> Method:
    """A failure, as for want of a C compiler, costs a warning and not the run."""
    chosen = torch.compile(plain)

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            chosen, reason = plain, str(error).strip().partition("\n")[0]
        warnings.warn(f"training goes on without torch.compile: {reason}", stacklevel=1)
        return plain(*args, **kwargs)

    return call


def _checkpointed(layer: nn.Module, forward: Method) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        modes, passes = modes_of(layer), itertools.count()

        def run(*args: Any) -> Any:
            with _again(layer, modes) if next(passes) else contextlib.nullcontext():
                return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    return call


@contextlib.contextmanager
def _again(layer: nn.Module, modes: Modes) -> Iterator[None]:
    """A second pass has the modes of the first, and must not count again in running statistics."""
    own = [(m, name, b) for m in modes for name, b in m.named_buffers(recurse=False)]
    for module, name, buffer in own:
        setattr(module, name, buffer.clone())
    try:
        with restoring_modes(layer):
            set_modes(modes)
            yield
    finally:
        for module, name, buffer in own:
            setattr(module, name, buffer)
