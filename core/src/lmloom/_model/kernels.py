"""Which of the installed kernels serve a device."""

import functools

import torch

from lmloom._interfaces.kernels import Kernels
from lmloom._registry.discovery import catalog


class NoKernels(Kernels):
    """Leaves everything to torch."""

    def suits(self, device: torch.device) -> bool:
        return True


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    offered = (entry.load()() for entry in catalog().entries if entry.kind == Kernels.kind)
    return next((k for k in offered if isinstance(k, Kernels) and k.suits(device)), NoKernels())
