"""The kernels for a CPU. LLVM is large, and is imported only when there is work for it."""

import platform
from collections.abc import Callable

import attrs
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import lmloom
from lmloom_kernels import blas
from lmloom_kernels.threads import parallel_for


@attrs.frozen
class LLVM(lmloom.Kernels):
    """Kernels that LLVM compiles for this processor when they are first needed.

    They need no C compiler. They run on x86-64 with AVX2, and on 64-bit Arm.
    """

    def suits(self, device: torch.device) -> bool:
        wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        return (
            device.type == "cpu"
            and (wide or platform.machine() in ("arm64", "aarch64"))
            and bool(parallel_for())
        )

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None
    ) -> Tensor | None:
        from lmloom_kernels import graph, launch

        if is_in_torch_dispatch_mode() and not launch.recording.get():
            return None  # Such as a count of FLOPs, which has to see the product.
        native = graph.linear(x, weight, bias, scales)
        return blas.linear(x, weight, bias) if native is None and scales is None else native

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        from lmloom_kernels import graph

        return graph.Graph().record(step)
