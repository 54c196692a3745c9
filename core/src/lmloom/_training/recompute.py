"""Activation checkpointing: a layer keeps its inputs alone, and runs again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@contextlib.contextmanager
def recomputing(encoder: nn.Module) -> Iterator[None]:
    """For each of the encoder's `layers` or, if it has none, for the whole."""
    stack = getattr(encoder, "layers", None)
    layers = set(stack) if isinstance(stack, nn.ModuleList | nn.Sequential) else {encoder}
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, layer, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _checkpointed(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    passes = 0

    def run(*args: Any) -> Any:
        nonlocal passes
        passes += 1
        with _spare_buffers(layer) if passes > 1 else contextlib.nullcontext():
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


@contextlib.contextmanager
def _spare_buffers(layer: nn.Module) -> Iterator[None]:
    """A second pass must not count again in running statistics."""
    own = [(m, name, b) for m in layer.modules() for name, b in m.named_buffers(recurse=False)]
    for module, name, buffer in own:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in own:
            setattr(module, name, buffer)
