"""Passes that find something out about a model, and leave it as it was."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from lmloom._model.snapshot import BeforePass
from lmloom._runtime.shards import local


@contextlib.contextmanager
def undone(device: torch.device, *modules: nn.Module) -> Iterator[None]:
    """Afterwards the modules' state and the random numbers are as they were."""
    before = BeforePass(device, *modules)
    try:
        yield
    finally:
        before.restore()


@contextlib.contextmanager
def with_noise_for_zeros(weights: Iterable[Tensor]) -> Iterator[None]:
    """A weight that is all zeros, as many are at first, would hide the faults before it."""
    generator = torch.Generator().manual_seed(0)
    trained = [local(each).data for each in weights if each.requires_grad]
    zeros = [weight for weight in trained if not weight.any()]
    with contextlib.ExitStack() as stack:
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        for weight in zeros:
            stack.callback(weight.zero_)
            weight.copy_(0.1 * torch.randn(weight.shape, generator=generator))
        yield
