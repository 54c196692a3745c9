"""Compiles kernels for this processor, and runs them on torch's own threads.

A launch is a record of 64-bit words: its size, the kernel's address, the number of places, how
many one thread takes at least, the grid, and the arguments. Any number run in one native call.
"""

import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from lmloom_kernels.language import FLOAT, INTEGER, Array, Code, Value
from lmloom_kernels.threads import parallel_for

Kernel = Callable[..., None]
Argument = Tensor | int | float | None

recording: ContextVar[Callable[[bytes, Sequence[Argument]], None] | None] = ContextVar(
    "recording", default=None
)

_WORTH_A_THREAD = 2**15  # multiplications
_COMPILING = threading.Lock()


def launch(
    kernel: Kernel, grid: Sequence[int], cost: int, *arguments: Argument, **fixed: Any
) -> None:
    """Call `kernel(code, place, *arguments, **fixed)` at each place of a grid of up to three axes.

    One call takes `cost` multiplications. A tensor arrives as an `Array`, whose axes of one
    broadcast. The kernel is compiled for the types of the arguments and the values of `fixed`.
    """
    words = [math.prod(grid), _WORTH_A_THREAD // cost + 1, *(1, 1, *grid)[-2:]]
    kinds: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            strides = (s * (n > 1) for n, s in zip(argument.shape, argument.stride(), strict=True))
            words += argument.data_ptr(), *(0, 0, 0, *strides)[-4:-1]
        elif isinstance(argument, int):
            words.append(argument)
        elif argument is not None:
            words.append(int.from_bytes(struct.pack(">f", argument)))
        kinds.append(getattr(argument, "dtype", type(argument)))
    address = _compiled(kernel, *kinds, **fixed)
    record = struct.pack(f"{len(words) + 2}q", len(words) + 2, address, *words)
    run(record)
    if keep := recording.get():
        keep(record, arguments)


def run(records: bytes) -> None:
    _runner()(records, len(records) // 8)


def are_rows(*tensors: object, dtype: torch.dtype = torch.float32) -> bool:
    """Whether each is None, or a plain tensor that a kernel can take."""
    return all(
        x is None
        or (
            type(x) in (Tensor, torch.nn.Parameter)
            and isinstance(x, Tensor)
            and (x.dtype, x.layout) == (dtype, torch.strided)
            and x.is_cpu
            and 0 < x.ndim <= 4
            and x.numel() > 0
            and (x.stride(-1) == 1 or x.shape[-1] == 1)
        )
        for x in tensors
    )


@functools.cache
def _compiled(kernel: Kernel, *kinds: Any, **fixed: Any) -> int:
    code, (first, last, record) = _function(INTEGER, INTEGER, INTEGER)
    words = _words(record)
    middle, inner = next(words), next(words)

    def argument(kind: Any) -> Array | Value | None:
        if isinstance(kind, torch.dtype):
            return Array(next(words), kind, (next(words), next(words), next(words)))
        if kind is float:
            bits = code.builder.trunc(next(words).ir, ir.IntType(32))
            return Value(code, code.builder.bitcast(bits, FLOAT))
        return next(words) if kind is int else None

    arguments = [*map(argument, kinds)]
    for i in code.range(first, last):
        kernel(code, (i // inner // middle, i // inner % middle, i % inner), *arguments, **fixed)
    return _address_of(code)


@functools.cache
def _runner() -> Any:
    code, (start, size) = _function(INTEGER, INTEGER)
    words = Array(start, torch.int64, ())
    kind = ir.FunctionType(ir.IntType(32), [INTEGER] * 5)
    spread = code.builder.inttoptr(INTEGER(parallel_for()), kind.as_pointer())
    for at in code.range(0, size, lambda at: words[at]):
        zero, rest = code.number(0), start + (at + 4) * 8
        given = zero, words[at + 2], words[at + 3], words[at + 1], rest
        code.builder.call(spread, [value.ir for value in given])
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(_address_of(code))


def _function(*parameters: Any) -> tuple[Code, list[Value]]:
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "kernel")
    code = Code(function)
    return code, [Value(code, parameter) for parameter in function.args]


def _words(start: Value) -> Iterator[Value]:
    return map(Array(start, torch.int64, ()).__getitem__, itertools.count())


_engines: list[Any] = []  # They own the machine code.


def _address_of(code: Code) -> int:
    code.builder.ret_void()
    with _COMPILING:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(str(code.builder.module))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # Variables become registers. The vectors are ours already.
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        engine = llvm.create_mcjit_compiler(module, machine)
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))
