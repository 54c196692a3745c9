"""Sees every operator that runs in a block, and keeps a bill.

Work in a backward pass is tied to the forward operator that caused it, by the number of its node in
autograd's graph. So it goes to the same module and is spared by the same mask, and a backward
kernel that has no formula costs twice its forward one. What is only recomputed costs nothing.
"""

import bisect
import collections
import contextlib
import functools
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_map

from lmloom_flops.formulas import Call, Formula, attention, formula_for, free, name_of
from lmloom_flops.sparsity import Gradients, Masks, dense, visible_share

_TORCH, _HERE = str(Path(torch.__file__).parent), str(Path(__file__).parent)
_RAW_MEMORY = ("data_ptr", "numpy", "__array__", "__dlpack__")

OPTIMIZER = "(optimizer)"
"""The place of all the work in an update but its passes. No module can have this name."""

nodes_made = torch._C._autograd._get_sequence_nr
"""How many nodes this thread has added to autograd's graphs."""


@contextlib.contextmanager
def counting() -> Iterator["Counter"]:
    """Count all that runs in a block."""
    with contextlib.ExitStack() as stack:
        counter = stack.enter_context(Counter())
        stack.enter_context(_Calls(counter, stack)).switch_off_compiler()
        yield counter


def active_counter() -> "Counter | None":
    modes = dispatch._get_current_dispatch_mode_stack()
    return next((mode for mode in reversed(modes) if isinstance(mode, Counter)), None)


@attrs.define(eq=False)
class Charge:
    """An item of the bill. Once the counting is over, `needed` gives the share that masks leave.

    A charge that `covers` some nodes stands for all of their backward pass.
    """

    flops: float
    place: str
    needed: Callable[[], float] | None = None
    declared: bool = False
    covers: bool = False


class _Operator(NamedTuple):
    """What is known of an operator. Views are skipped, and so are those that `_Calls` counts."""

    is_skipped: bool
    name: str = ""
    formula: Formula | None = None
    changes_lists: bool = False
    func: Any = None  # It is kept alive, so that no other gets its id.


_OPERATORS: dict[int, _Operator] = {}  # by identity, as their hashes are slow


def _described(func: Any) -> _Operator:
    if id(func) not in _OPERATORS:
        if isinstance(func, HigherOrderOperator):
            return _Operator(is_skipped=True)
        name, whole_name = name_of(func), func.overloadpacket.__name__
        is_view = func.is_view or name.startswith(("unsafe_view", "unsafe_split"))
        changes_lists = whole_name.startswith("_foreach") and whole_name.endswith("_")
        _OPERATORS[id(func)] = _Operator(is_view, name, formula_for(func), changes_lists, func)
    return _OPERATORS[id(func)]


class Counter(dispatch.TorchDispatchMode):
    """Charges work to the last of `places`. `unknown` names the first that it could not count."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places, self.operators, self._covered = [""], 0, 0
        self.unknown: str | None = None
        self._charges: list[Charge] = []
        self._causes: dict[int, Charge] = {}  # by the number of a node
        self._owed = set[Charge]()  # for backward passes that have not begun
        self._masks, self._gradients = Masks(), Gradients()
        self._unwritten = weakref.WeakSet[torch.UntypedStorage]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import the compiler, which takes seconds.

    def totals(self) -> dict[str, float]:
        totals = collections.defaultdict[str, float](float)
        for charge in self._charges:
            totals[charge.place] += charge.flops * (charge.needed() if charge.needed else 1)
        return dict(totals)

    @property
    def total(self) -> float:
        return math.fsum(self.totals().values())

    @property
    def declared(self) -> float:
        return math.fsum(charge.flops for charge in self._charges if charge.declared)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self.operators = kwargs or {}, self.operators + 1
        node, operator = torch._C._current_autograd_node(), _described(func)
        if (cause := self._cause(node)) and cause.covers:
            if cause in self._owed:
                self._owed.remove(cause)
                self._charges.append(cause)
        elif not (self._covered or operator.is_skipped):
            return self._count(Call(func, args, kwargs, None), operator, node, cause)
        return func(*args, **kwargs)

    def _count(self, call: Call, operator: _Operator, node: Any, cause: Charge | None) -> Any:
        func, args, kwargs, _ = call
        run, name, needed = functools.partial(func, *args, **kwargs), operator.name, None
        if operator.changes_lists:
            run = functools.partial(_with_new_versions, run, args[0])
        if node is None and self.places[-1] != OPTIMIZER and self._masks.wants(name):
            shapes_only = name.endswith("_like") or name.startswith("new_")
            inputs = [] if shapes_only else [*dense(args)]
            result, needed = self._masks.follow(func, name, inputs, run)
        else:
            result = run()
        call = Call(func, args, kwargs, result)
        if self._unwritten or "empty" in name:
            self._watch_memory(call, operator)
        if cause and not isinstance(node, torch.autograd.function.BackwardCFunction):
            needed = cause.needed
        share = 1 if node is None else self._gradients.follow(name, args, result)
        charge = Charge(share * self._flops(call, operator, cause), self._place(node), needed)
        # A hook may copy an operator's inputs after its node is made, and before it runs.
        number = nodes_made() - 1
        earlier = self._causes.get(number)
        if not earlier or (charge.flops and not (earlier.flops or earlier.covers)):
            self._causes[number] = charge
        if charge.flops and not (node and _is_recomputing(node)):
            self._charges.append(charge)
        return result

    def _flops(self, call: Call, operator: _Operator, cause: Charge | None) -> float:
        with contextlib.suppress(Exception):  # A formula that fails must not stop the run.
            if operator.formula:
                return operator.formula(call)
            if cause and "backward" in operator.name:
                return 2 * cause.flops
            if (flops := _decomposed(call)) is not None:
                return flops
        self.miss(f"the operator {call.operator.overloadpacket}")
        return 0

    def _cause(self, node: Any) -> Charge | None:
        return None if node is None else self._causes.get(node._sequence_nr())

    def _place(self, node: Any) -> str:
        """A node that no counted operator made, as of a view, belongs with the one before it."""
        if node is None or not self._causes:
            return self.places[-1]
        if not (cause := self._cause(node)):
            numbers = sorted(self._causes)
            cause = self._causes[numbers[max(bisect.bisect(numbers, node._sequence_nr()) - 1, 0)]]
        return cause.place

    def _watch_memory(self, call: Call, operator: _Operator) -> None:
        """A tensor that is read before torch has written it was filled by some other code."""
        if "empty" in operator.name:
            fresh = (x for x in dense([call.result]) if x.is_floating_point() and x.numel())
            self._unwritten.update(tensor.untyped_storage() for tensor in fresh)
            return
        given = {x.untyped_storage() for x in dense([*call.args, *call.kwargs.values()])}
        if not (touched := [storage for storage in given if storage in self._unwritten]):
            return
        writes = call.operator._schema.is_mutable or operator.formula is free
        self._unwritten.difference_update(touched)
        if not writes:
            self.miss("a kernel outside torch, whose result is read")

    def _is_covered(self, node: Any) -> bool:
        cause = self._cause(node)
        return bool(self._covered or (cause and cause.covers))

    def miss(self, what: str) -> None:
        """Note work that cannot be counted, unless a declaration covers it."""
        node = torch._C._current_autograd_node()
        if not (self.unknown or self._is_covered(node)):
            frames = reversed(traceback.extract_stack())
            caller = next(f for f in frames if not f.filename.startswith((_TORCH, _HERE)))
            where = f"at {Path(caller.filename).name}:{caller.lineno}"
            self.unknown = f"{what} {f'in {node.name()}' if node else where}"

    def declaring(self, forward: float, backward: float) -> contextlib.AbstractContextManager[None]:
        """`lmloom.declared_flops` calls this."""
        return self.covering(forward, backward, declared=True)

    @contextlib.contextmanager
    def covering(self, forward: float, backward: float, *, declared: bool) -> Iterator[None]:
        """Charge these in place of all that runs in the block, and of its backward pass."""
        node, first = torch._C._current_autograd_node(), nodes_made()
        place, inside_another = self._place(node), self._is_covered(node)
        self._covered += 1
        try:
            yield
        finally:
            self._covered -= 1
        if inside_another:
            return
        if forward:
            self._unwritten.clear()
        cause = Charge(backward, place, declared=declared, covers=True)
        self._causes |= dict.fromkeys(range(first, nodes_made()), cause)
        self._owed.add(cause)
        if not (node and _is_recomputing(node)):
            self._charges.append(Charge(forward, place, declared=declared))


def _with_new_versions(run: Callable[[], Any], tensors: list[Tensor]) -> Any:
    """Under a dispatch mode, torch forgets to note that a `foreach` operator has changed them."""
    before = [tensor._version for tensor in tensors]
    result = run()
    torch.autograd.graph.increment_version(
        tensor
        for tensor, version in zip(tensors, before, strict=True)
        if tensor._version == version
    )
    return result


def _is_recomputing(node: Any) -> bool:
    """Whether `torch.utils.checkpoint` is running a pass again, in either of its two ways."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    again = hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")
    return again or node.name() == "CheckpointFunctionBackward"


def _decomposed(call: Call) -> float | None:
    """What a call costs when it is written with simpler operators, if torch knows how."""

    def hollow(value: Any) -> Any:
        return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value

    args, kwargs = tree_map(hollow, (call.args, call.kwargs))
    simpler = torch._decomp.decomposition_table.get(call.operator, call.operator.decompose)
    with torch.no_grad(), Counter() as counter:
        result = simpler(*args, **kwargs)
    return None if result is NotImplemented or counter.unknown else counter.total


# What torch's dispatcher never hears of


class _Calls(TorchFunctionMode):
    """Sees memory that leaves torch, as for a Triton kernel, and operators that take functions."""

    def __init__(self, counter: Counter, stack: contextlib.ExitStack) -> None:
        self.counter, self.stack, self.may_compile = counter, stack, True

    def switch_off_compiler(self) -> None:
        """A compiled graph would hide its work. A part may import the compiler at any moment."""
        if hasattr(sys.modules.get("torch._dynamo"), "set_stance"):
            with contextlib.suppress(RuntimeError):  # It refuses inside a compiled function.
                self.stack.enter_context(torch.compiler.set_stance("force_eager"))
                self.may_compile = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__":  # Such as `x.shape`, which is half of all calls.
            return func(*args)
        if self.may_compile and "torch._dynamo" in sys.modules:
            self.switch_off_compiler()
        if isinstance(func, HigherOrderOperator):
            return torch.compiler.disable(self._higher_order)(func, args, kwargs or {})
        if func.__name__ in _RAW_MEMORY and args[0].is_floating_point() and args[0].ndim:
            caller = sys._getframe(1).f_code
            if not caller.co_filename.startswith(_TORCH) or caller.co_name in _RAW_MEMORY:
                self.counter.miss(f"what is done outside torch after `{func.__name__}`")
        return func(*args, **kwargs or {})

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Only torch's compiler finds the weights that such an operator's functions close over."""
        flops = 0.0
        if func.name() == "flex_attention":
            with dispatch._disable_current_modes():
                flops, args = _flex_attention(*args), args[:7]  # The rest are for those weights.
        else:
            self.counter.miss(f"the operator {func.name()}")
        with (
            self.counter.covering(flops, 2 * flops, declared=False),
            dispatch._disable_current_modes(),
            torch.compiler.set_stance("default"),
            torch._dynamo.utils.disable_cache_limit(),
        ):
            return torch.compile(_call, backend="eager", fullgraph=True)(func, args, kwargs)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _flex_attention(q: Tensor, k: Tensor, v: Tensor, _: Any, blocks: Any, *rest: Any) -> float:
    from torch.nn.attention.flex_attention import create_mask

    rows, heads, queries, _ = q.shape
    mask = create_mask(blocks[-1], rows, heads, queries, k.shape[2], q.device)
    return attention(q, v, visible_share(mask, queries, k.shape[2], causal=False))
