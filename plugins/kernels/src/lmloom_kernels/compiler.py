"""Just enough of a language to write a kernel in Python. Running the kernel writes its LLVM IR.

Numbers are 64-bit integers, float32, or vectors of `LANES` float32. Python's own loops and
conditions act while the IR is written, and those of `Code` when it runs.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs
import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from lmloom_kernels.internals import parallel_for

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
SUMS = 12 if LANES == 8 else 24  # vectors that fit the registers, beside what is added to them
AHEAD = 4096  # bytes, by which a stream from memory is prefetched

INTEGER, FLOAT, POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
VECTOR = ir.VectorType(FLOAT, LANES)
ELEMENTS = {
    torch.float32: FLOAT,
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),
    torch.int8: ir.IntType(8),
    torch.bool: ir.IntType(8),
    torch.int64: INTEGER,
}

_I32 = ir.IntType(32)
_BITS = ir.VectorType(_I32, LANES)


def _operator(on_integers: str, on_floats: str) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        builder, (a, b) = self.code.builder, self.code.alike(self, other)
        if a.type == INTEGER:
            return Value(self.code, getattr(builder, on_integers)(a, b))
        return Value(self.code, getattr(builder, on_floats)(a, b, flags=["contract"]))

    return apply


@attrs.frozen(eq=False)
class Value:
    code: Code
    ir: Any

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = __floordiv__ = _operator("udiv", "fdiv")
    __mod__ = _operator("urem", "frem")

    def __rtruediv__(self, other: float) -> Value:
        return Value(self.code, ir.Constant(self.ir.type, other)) / self

    def __lt__(self, other: Value | float) -> Value:
        builder, (a, b) = self.code.builder, self.code.alike(self, other)
        compare = builder.icmp_signed if a.type == INTEGER else builder.fcmp_ordered
        return Value(self.code, compare("<", a, b))

    def __gt__(self, other: Value | float) -> Value:
        a, b = (Value(self.code, operand) for operand in self.code.alike(self, other))
        return b < a

    def clamp(self, low: Value | float | None = None, high: Value | float | None = None) -> Value:
        """A nan stays one."""
        value = self if low is None else self.code.where(self < low, low, self)
        return value if high is None else self.code.where(value > high, high, value)

    def sum(self) -> Value:
        return self._across_lanes(Value.__add__)

    def max(self) -> Value:
        return self._across_lanes(Value.clamp)

    def _across_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        builder, value = self.code.builder, self
        while (half := value.ir.type.count // 2) > 0:
            lanes = (ir.VectorType(_I32, half)([*range(i, i + half)]) for i in (0, half))
            halves = (builder.shuffle_vector(value.ir, value.ir, mask) for mask in lanes)
            value = combine(*(Value(self.code, half) for half in halves))
        return Value(self.code, builder.extract_element(value.ir, _I32(0)))

    def sqrt(self) -> Value:
        name = "llvm.sqrt.f32" if self.ir.type == FLOAT else f"llvm.sqrt.v{LANES}f32"
        return Value(self.code, self.code.call(name, self.ir.type, self.ir))

    def exp(self) -> Value:
        """Of a vector, as 2^n e^r with a Taylor series for the small r. It underflows to 0."""
        builder, x = self.code.builder, self.clamp(-88.0, 88.0)
        shifted = x * math.log2(math.e) + (1.5 * 2**23 + 127)  # The last bits become n + 127.
        n = shifted - (1.5 * 2**23 + 127)
        r = x - n * 0.693359375 - n * (math.log(2) - 0.693359375)  # The first product is exact.
        series = r / 7 + 1
        for k in range(6, 0, -1):
            series = series * r * (1 / k) + 1
        power = builder.shl(builder.bitcast(shifted.ir, _BITS), _BITS(23))
        return series * Value(self.code, builder.bitcast(power, VECTOR))


Place = tuple[Value, Value, Value]  # in a kernel's grid


class Part(NamedTuple):
    """`LANES` places of a row. If the row ends among them, `inside` says which exist."""

    start: Value
    inside: Value | None = None

    def filled(self, value: Value, beyond: float) -> Value:
        return value if self.inside is None else value.code.where(self.inside, value, beyond)


@attrs.frozen
class Array:
    """A tensor of up to four dimensions, the last of them contiguous.

    An integer reads one element of the first row. A `Part` reads a vector, as float32.
    """

    start: Value
    dtype: torch.dtype
    strides: tuple[Value, ...]

    def row(self, *place: Value | int) -> Array:
        steps = (stride * i for stride, i in zip(self.strides[::-1], place[::-1], strict=False))
        return attrs.evolve(
            self, start=sum(steps, self.start.code.number(0)) * self.dtype.itemsize + self.start
        )

    def __getitem__(self, where: Value | int | Part) -> Value:
        code, element = self.start.code, ELEMENTS[self.dtype]
        builder, address = code.builder, self._address(where)
        if not isinstance(where, Part):
            one = builder.load(address, typ=element)
            return Value(code, one if element == FLOAT else builder.sext(one, INTEGER))
        kind = ir.VectorType(element, LANES)
        if where.inside is None:
            held = builder.load(address, typ=kind, align=1)
        else:
            name = f"llvm.masked.load.v{LANES}{element.intrinsic_name}.p0"
            held = code.call(name, kind, address, _I32(1), where.inside.ir, kind(None))
        if self.dtype == torch.bfloat16:  # It is the upper half of a float32.
            held = builder.bitcast(builder.shl(builder.zext(held, _BITS), _BITS(16)), VECTOR)
        widen = builder.fpext if self.dtype.is_floating_point else builder.sitofp
        return Value(code, widen(held, VECTOR))

    def __setitem__(self, where: Value | int | Part, value: Value) -> None:
        code, address = self.start.code, self._address(where)
        if isinstance(where, Part) and where.inside is not None:
            name = f"llvm.masked.store.v{LANES}f32.p0"
            code.call(name, ir.VoidType(), value.ir, address, _I32(1), where.inside.ir)
        else:
            code.builder.store(value.ir, address, align=1)

    def prefetch(self, where: Part, ahead: int) -> None:
        """Ask for what lies so many bytes further on. That may be anywhere."""
        address = self._address(where.start + ahead // self.dtype.itemsize)
        hints = _I32(0), _I32(2), _I32(1)  # to be read, into the second cache, as data
        self.start.code.call("llvm.prefetch.p0", ir.VoidType(), address, *hints)

    def _address(self, where: Value | int | Part) -> Any:
        builder, index = self.start.code.builder, where.start if isinstance(where, Part) else where
        first = builder.inttoptr(self.start.ir, POINTER)
        return builder.gep(
            first, [self.start.code.alike(self.start, index)[1]], source_etype=ELEMENTS[self.dtype]
        )


class Variable:
    """What a loop changes."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        with self._code.builder.goto_entry_block():
            self._slot = self._code.builder.alloca(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self._slot)


class Code:
    """The body of one function."""

    def __init__(self, function: Any) -> None:
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)

    def number(self, value: float) -> Value:
        return Value(self, INTEGER(value) if isinstance(value, int) else FLOAT(value))

    def vector(self, value: float) -> Value:
        return Value(self, VECTOR(value))

    def where(self, condition: Value, yes: Value | float, no: Value | float) -> Value:
        return Value(self, self.builder.select(condition.ir, *self.alike(yes, no)))

    def when(self, condition: Value) -> Any:
        """A `with` block that runs only then."""
        return self.builder.if_then(condition.ir)

    def range(
        self, start: Value | int, stop: Value, step: int | Callable[[Value], Value] = 1
    ) -> Iterator[Value]:
        index = Variable(self.number(0) + start)
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch((index.value < stop).ir, body, after)
        self.builder.position_at_end(body)
        yield index.value
        index.value += step(index.value) if callable(step) else step
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def parts(self, size: Value) -> Iterator[Part]:
        """A loop over a row. Its body is written twice: for whole vectors, and for the rest."""
        whole = size - size % LANES
        yield from map(Part, self.range(0, whole, LANES))
        with self.when(whole < size):
            yield self.part(whole, size)

    def part(self, start: Value | int, size: Value | int) -> Part:
        if isinstance(start, int) and isinstance(size, int) and start + LANES <= size:
            return Part(self.number(start))
        start = self.number(0) + start
        places = ir.VectorType(INTEGER, LANES)([*range(LANES)])
        left = self._spread((self.number(0) + size - start).ir)
        return Part(start, Value(self, self.builder.icmp_signed("<", places, left)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        module, kind = self.builder.module, ir.FunctionType(result, [a.type for a in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(function, arguments)

    def alike(self, *values: Value | float) -> list[Any]:
        """As the widest of their types: an integer, then a float, then a vector."""
        kinds = [value.ir.type for value in values if isinstance(value, Value)]
        kind = max(kinds, key=lambda kind: (isinstance(kind, ir.VectorType), kind == FLOAT))
        return [self._cast(x.ir, kind) if isinstance(x, Value) else kind(x) for x in values]

    def _cast(self, value: Any, kind: Any) -> Any:
        if value.type == INTEGER != kind:
            value = self.builder.sitofp(value, FLOAT)
        return value if value.type == kind else self._spread(value)

    def _spread(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, LANES)(None)
        first = self.builder.insert_element(empty, scalar, _I32(0))
        return self.builder.shuffle_vector(first, empty, _BITS(None))


# Kernels are compiled for this processor, and run on torch's own threads.
#
# A launch is a record of 64-bit words: its size, the kernel's address, the number of places, how
# many one thread takes at least, the grid, and the arguments. Any number run in one native call.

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
