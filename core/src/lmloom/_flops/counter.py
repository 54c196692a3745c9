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
import traceback
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_map

from lmloom._errors import LmloomError
from lmloom._flops.formulas import Call, Formula, formula_for, free, name_of
from lmloom._flops.gradients import Gradients
from lmloom._flops.masks import Masks, dense

TORCH, _HERE = str(Path(torch.__file__).parent), str(Path(__file__).parent)

OPTIMIZER = "(optimizer)"
"""The place of all the work in an update but its passes. No module can have this name."""

nodes_made = torch._C._autograd._get_sequence_nr
"""How many nodes this thread has added to autograd's graphs."""


@attrs.define(eq=False)
class Charge:
    """`needed` gives the share of `flops` that masks leave, once the counting is over.

    One that `covers` some nodes stands for all of their backward pass.
    """

    flops: float
    place: str
    needed: Callable[[], float] | None = None
    declared: bool = False
    covers: bool = False


class _Operator(NamedTuple):
    """A view is no work, and an operator that takes functions is seen to before it gets here."""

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
    """Work goes to the last of `places`. `unknown` names the first that could not be counted."""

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
        earlier = self._causes.get(number := nodes_made() - 1)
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
        return bool(self._covered or ((cause := self._cause(node)) and cause.covers))

    def miss(self, what: str) -> None:
        node = torch._C._current_autograd_node()
        if not (self.unknown or self._is_covered(node)):
            frames = reversed(traceback.extract_stack())
            caller = next(f for f in frames if not f.filename.startswith((TORCH, _HERE)))
            where = f"at {Path(caller.filename).name}:{caller.lineno}"
            self.unknown = f"{what} {f'in {node.name()}' if node else where}"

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
    """As `torch.utils.checkpoint` does, in either of its two ways."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    again = hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")
    return again or node.name() == "CheckpointFunctionBackward"


def _decomposed(call: Call) -> float | None:
    """What it costs when it is written with simpler operators, as torch knows how for many."""

    def hollow(value: Any) -> Any:
        return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value

    args, kwargs = tree_map(hollow, (call.args, call.kwargs))
    simpler = torch._decomp.decomposition_table.get(call.operator, call.operator.decompose)
    with torch.no_grad(), Counter() as counter:
        result = simpler(*args, **kwargs)
    return None if result is NotImplemented or counter.unknown else counter.total


def active_counter() -> Counter | None:
    modes = dispatch._get_current_dispatch_mode_stack()
    return next((mode for mode in reversed(modes) if isinstance(mode, Counter)), None)


@contextlib.contextmanager
def declared_flops(forward: float, backward: float | None = None) -> Iterator[None]:
    """A block whose arithmetic lmloom cannot see, such as a Triton kernel's, or would overrate.

    `forward` replaces the count of all that runs in the block, for the whole batch. If gradients
    pass through it, `backward` is added, which is by default twice as much.
    """
    if torch.compiler.is_compiling() or not (counter := active_counter()):
        yield
        return
    amounts = float(forward), float(2 * forward if backward is None else backward)
    if not all(0 <= amount < math.inf for amount in amounts):
        raise LmloomError(
            f"declared_flops takes numbers of 0 or more, not {forward} and {backward}"
        )
    with counter.covering(*amounts, declared=True):
        yield


@contextlib.contextmanager
def charged_to(place: str) -> Iterator[None]:
    places = counter.places if (counter := active_counter()) else []
    places.append(place)
    try:
        yield
    finally:
        places.pop()


def uncountable(what: str, way_out: str = "") -> LmloomError:
    return LmloomError(
        f"cannot count the FLOPs of {what}. Put it in a block "
        f"`with lmloom.declared_flops(N):`{way_out}."
    )
