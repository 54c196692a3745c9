"""torch's own threads, which the kernels share."""

import ctypes
import functools
from pathlib import Path

import torch


@functools.cache
def parallel_for() -> int:
    """The address of torch's parallel loop, from its stable C interface, or 0."""
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll"):
            return (
                ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
            )
    return 0
