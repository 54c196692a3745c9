"""CUDA graphs."""

from collections.abc import Callable

import attrs
import torch

import lmloom
from lmloom_kernels.operations import Calls, Watch


@attrs.frozen
class CUDAGraphs(lmloom.Kernels):
    """Launches all of a step's work on a GPU at once, as a CUDA graph."""

    def suits(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Capturing computes nothing. So the step is taken first, on the stream that it warms."""
        main, side, watch = torch.cuda.current_stream(), torch.cuda.Stream(), Watch()  # type: ignore[no-untyped-call]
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
