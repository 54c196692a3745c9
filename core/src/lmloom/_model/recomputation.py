"""Activation checkpointing: a function keeps only its inputs, and runs again for its gradient.

Autograd keeps the graph of the first pass, and the second only supplies the tensors that the graph
had saved. So the gradients are those of a plain pass if those tensors come out the same. To that
end the second pass starts from the state that the first found, and is undone afterwards. Each time,
a sample of the saved tensors is compared, which catches any state that is out of sight.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Layout, tensors_in
from lmloom._interfaces.callback import declared_flops
from lmloom._interfaces.regularizer import collecting
from lmloom._model.snapshot import (
    Arguments,
    BeforePass,
    Snapshot,
    gradients_set_aside,
    modes_of,
    restoring_modes,
    set_modes,
)

_SAMPLE = 1024  # entries of each saved tensor
_SAMPLED, _THEN_EVERY = 128, 17  # A loop over time saves thousands of small tensors.
_PRIME = 2**31 - 1  # Its multiples visit every entry of a tensor, and follow none of its axes.

_copies = WeakIdKeyDictionary()
_unread: weakref.WeakKeyDictionary[nn.Module, tuple[Tensor, str]] = weakref.WeakKeyDictionary()


def recomputed(
    function: Callable[..., Any], modules: Sequence[nn.Module], refusal: str, *arguments: Any
) -> Any:
    """`function(*arguments)`, whose state is in `modules`. If it cannot repeat itself, it stops.

    `refusal` says what could not be recomputed, and what to do instead.
    """
    call, given = _Call(function, modules, refusal, arguments), Arguments(arguments)
    try:
        with collecting(pass_on=1):
            return call.first_pass(arguments)
    except RuntimeError as error:
        if "support saved tensor hooks" not in str(error):
            raise
    if given.are_overwritten:
        raise LmloomError(f"{refusal} It uses torch.func after it has overwritten an input.")
    call.state.restore()  # torch.func cannot work under hooks, so this call keeps its tensors.
    given.restore()
    return function(*arguments)


def refuse_if_misrecomputed(model: nn.Module) -> None:
    """Raise if a second pass on a GPU has differed. To ask in every step would be slow."""
    if not _unread:
        return
    for module in model.modules():
        differed, refusal = _unread.pop(module, (False, ""))
        if differed:
            raise _differs(refusal)


class _Saved:
    """Stands in autograd's graph for a saved tensor, which it holds only while that is needed."""

    def __init__(self, tensor: Tensor) -> None:
        self.form = _form(tensor)
        self.sample: Tensor | None = None
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = tensor._version

    @property
    def is_overwritten(self) -> bool:
        return self.tensor is not None and self.tensor._version != self.version


class _Call:
    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[nn.Module],
        refusal: str,
        arguments: tuple[Any, ...],
    ) -> None:
        self.function, self.modules, self.refusal = function, modules, refusal
        self.device = device = _device(arguments, modules)
        self.modes = [modes_of(module) for module in modules]
        self.autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type} - {"meta"}
        ]
        self.inputs = map_inputs(_shared_copy, arguments)
        self.state = BeforePass(device, *modules)
        self.objects = Snapshot(*_objects_in(arguments))
        self.saved: list[weakref.ref[_Saved]] = []
        self.has_ended = False

    def first_pass(self, arguments: tuple[Any, ...]) -> Any:
        """Run the function. It keeps its tensors until it ends, as it may take a gradient."""
        with saved_tensors_hooks(self._pack, self._unpack):
            result = self.function(*arguments)
        for saved in filter(None, (reference() for reference in self.saved)):
            if not saved.is_overwritten:  # One that is stays, and raises if it is ever needed.
                saved.tensor = None
        self.has_ended = True
        return result

    def _pack(self, tensor: Tensor) -> Any:
        saved, index = _Saved(tensor), len(self.saved)
        if index < _SAMPLED or index % _THEN_EVERY == 0:
            with declared_flops(0):
                saved.sample = _sample(tensor)
        self.saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: Any) -> Any:
        if saved.tensor is None:
            with torch.enable_grad(), declared_flops(0):  # The arithmetic needs no second pass.
                self._second_pass()
        if saved.is_overwritten:
            raise RuntimeError(
                "a tensor that is needed for a gradient has been modified by an inplace operation"
            )
        tensor = saved.tensor
        if self.has_ended:
            saved.tensor = None
        return tensor

    def _second_pass(self) -> None:
        waiting, samples = iter(self.saved), list[tuple[Tensor, Tensor]]()

        def pack(tensor: Tensor) -> Tensor:
            if (reference := next(waiting, None)) is None:
                raise _differs(self.refusal)
            if saved := reference():
                if _form(tensor) != saved.form:
                    raise _differs(self.refusal)
                if saved.tensor is None:
                    saved.hold(tensor)
                if saved.sample is not None and (sample := _sample(tensor)) is not None:
                    samples.append((saved.sample, sample))
            return tensor.detach()

        with self._as_at_first():
            inputs = map_inputs(functools.cache(_copy), self.inputs)
            with saved_tensors_hooks(pack, lambda tensor: tensor):
                self.function(*inputs)  # To its end, where it may put back what it has changed.
        if next(waiting, None):
            raise _differs(self.refusal)
        self._compare(samples)

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            now = BeforePass(self.device, *self.modules, *_objects_in(self.inputs))
            stack.callback(now.restore)
            for module, modes in zip(self.modules, self.modes, strict=True):
                stack.enter_context(restoring_modes(module))
                set_modes(modes)
                stack.enter_context(gradients_set_aside(module.parameters()))
            self.state.restore()
            self.objects.restore()
            for kind, dtype, enabled in self.autocasts:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            stack.enter_context(collecting(pass_on=None))
            yield

    def _compare(self, samples: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Stop if the passes differ, but for rounding: kernels may sum in any order."""
        samples = [pair for pair in samples if pair[0].device == self.device]
        if not samples or self.device.type == "meta":
            return
        first, second = (
            torch.stack([sample.float() for sample in side]).nan_to_num(0, 0, 0)
            for side in zip(*samples, strict=True)
        )
        halved = any(sample.dtype in (torch.bfloat16, torch.float16) for sample, _ in samples)
        error, size = (first - second).norm(dim=1), first.norm(dim=1)
        differed = (error > (1e-2 if halved else 1e-5) * size).any()
        if self.device.type != "cpu":
            earlier, _ = _unread.get(self.modules[0], (False, ""))
            _unread[self.modules[0]] = differed | earlier, self.refusal
        elif differed:
            raise _differs(self.refusal)


def _differs(refusal: str) -> LmloomError:
    return LmloomError(
        f"{refusal} Its second pass gave other numbers than its first, so the gradients would be "
        "wrong. It depends on something that changes and that no attribute or buffer holds, such "
        "as a global variable, or it overwrites a large weight."
    )


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """New containers and layouts, with `function` of each tensor in them."""
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, Layout):
        layout = copy.copy(inputs)
        layout.memo = map_inputs(function, inputs.memo)
        return layout
    if isinstance(inputs, dict):
        same_kind = copy.copy(inputs)
        for name, item in inputs.items():
            same_kind[name] = map_inputs(function, item)
        return same_kind
    if isinstance(inputs, list | tuple):
        items = [map_inputs(function, item) for item in inputs]
        return getattr(inputs, "_make", type(inputs))(items)
    return inputs


def _objects_in(inputs: Any) -> Iterator[object]:
    """The objects among the inputs that `map_inputs` does not make anew."""
    if isinstance(inputs, Layout):
        yield from _objects_in(inputs.memo)
    elif isinstance(inputs, dict | list | tuple):
        for item in inputs.values() if isinstance(inputs, dict) else inputs:
            yield from _objects_in(item)
    elif not isinstance(inputs, Tensor):
        yield inputs


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, on which the choice of a kernel may depend."""
    if isinstance(tensor, nn.Parameter) or tensor.layout != torch.strided or 0 in tensor.stride():
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _shared_copy(tensor: Tensor) -> Tensor:
    """A copy of an input, which may be overwritten later. Calls that get it unchanged share one."""
    if isinstance(tensor, nn.Parameter) or tensor.is_inference():
        return tensor
    version, reference = _copies.get(tensor, (None, None))
    if version != tensor._version or (kept := reference()) is None:
        kept = _copy(tensor.detach()).requires_grad_(tensor.requires_grad)
        _copies[tensor] = tensor._version, weakref.ref(kept)
    found: Tensor = kept
    return found


def _device(arguments: Any, modules: Sequence[nn.Module]) -> torch.device:
    tensors = tensors_in(arguments) or [p for module in modules for p in module.parameters()]
    return tensors[0].device if tensors else torch.device("cpu")


def _form(tensor: Tensor) -> tuple[object, ...]:
    is_workspace = tensor.dtype == torch.uint8 or tensor.is_nested
    return tensor.dtype, None if is_workspace else tensor.shape


def _sample(tensor: Tensor) -> Tensor | None:
    """Some entries, or None for what a fused kernel may leave unwritten: a workspace or a seed."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return None
    is_seed = not tensor.is_floating_point() and tensor.numel() <= 2
    if is_seed or (tensor.itemsize == 1 and tensor.dtype != torch.bool):
        return None
    return tensor.detach().take(_places(tensor.numel(), tensor.device)).real


@functools.lru_cache(maxsize=256)
def _places(entries: int, device: torch.device) -> Tensor:
    places = np.arange(_SAMPLE, dtype=np.int64) * _PRIME % entries
    return torch.from_numpy(places).to(device, non_blocking=True)
