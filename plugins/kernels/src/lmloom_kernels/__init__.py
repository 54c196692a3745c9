"""Fast inference for lmloom: native kernels on a CPU, and CUDA graphs on a GPU."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("kernels", "llvm", "lmloom_kernels.backends:LLVM", "Native kernels for this CPU")
    summary = "Each step on a GPU as one CUDA graph"
    registry.add("kernels", "cuda-graphs", "lmloom_kernels.backends:CUDAGraphs", summary)
