"""Faster ways to compute what torch would, and which of those installed serve a device."""

import abc
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lmloom._interfaces.part import Part
from lmloom._registry.discovery import catalog


class Kernels(Part):
    """Speeds up inference on one kind of device. Implement `suits`, and either other method.

    No spec names it. Of those installed that suit a device, lmloom uses the first by name.
    It compares their results with torch's, and does without them where they differ or raise.
    """

    kind = "kernels"

    @abc.abstractmethod
    def suits(self, device: torch.device) -> bool:
        """Whether it can run there."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None
    ) -> Tensor | None:
        """`x @ weight.T * scales + bias` in float32, or None to leave this call to torch.

        `x` is float32 and needs no gradient. `weight` is float32, bfloat16, float16 or int8.
        """
        return None

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Take one `step`, and return a faster way to take each further one, or None.

        A step reads and writes the same tensors each time, and their shapes do not change. The
        model's GPU, if it has one, is the current device.
        """
        step()
        return None


class NoKernels(Kernels):
    """Leaves everything to torch."""

    def suits(self, device: torch.device) -> bool:
        return True


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    offered = (entry.load()() for entry in catalog().entries if entry.kind == Kernels.kind)
    return next((k for k in offered if isinstance(k, Kernels) and k.suits(device)), NoKernels())
