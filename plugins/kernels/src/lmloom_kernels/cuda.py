"""CUDA graphs."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

import lmloom
from lmloom_kernels.operations import Calls, Watch, tensors_in


class _OnOneGPU(Watch):
    """A graph holds one GPU's work. What the CPU computed, or sent over, would be left out."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if not func.is_view:
            gpu = torch.device("cuda", torch.cuda.current_device())
            copies = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
            read = [x for x in tensors_in(args) if x.ndim or copies]  # Others are mere numbers.
            self.repeatable &= all(x.device == gpu for x in tensors_in((read, result)))
        return result


@attrs.frozen
class CUDAGraphs(lmloom.Kernels):
    """Launches all of a step's work on a GPU at once, as a CUDA graph."""

    def suits(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Capturing computes nothing. So the step is taken first, on the stream that it warms."""
        main, side, watch = torch.cuda.current_stream(), torch.cuda.Stream(), _OnOneGPU()  # type: ignore[no-untyped-call]
        side.wait_stream(main)
        with torch.cuda.stream(side), watch, Calls(watch):
            step()
        main.wait_stream(side)
        if not watch.repeatable:
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            step()
        return graph.replay
