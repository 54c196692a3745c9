"""The zeros that spare work: scores that a mask hides, and the gradients of slices."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

_HIDDEN = -5e3  # A lower score stands in for minus infinity, as do those near BERT's -10,000.

_MASKING = ("masked_fill", "where", "index_put", "add", "sub", "mul", "minimum", "tril", "triu")
_COPYING = ("to_copy", "cat", "constant_pad_nd", "native_dropout")
_CARRYING = (*_MASKING, *_COPYING, "softmax", "safe_softmax", "log_softmax")

_ZEROS = ("zeros", "new_zeros", "zeros_like")
_SPREADING = (
    "select_backward", "slice_backward", "diagonal_backward", "embedding_dense_backward",
    "index_put", "index_put_impl", "index_add", "scatter", "scatter_add", "masked_scatter",
    "constant_pad_nd", "cat", "stack", "clone", "copy", "to_copy", "add",
)  # fmt: skip


def visible_share(mask: Tensor | None, queries: int, keys: int, *, causal: bool) -> float:
    """The share of pairs that are visible, given the arguments of torch's fused attention."""
    if mask is None:
        square = min(queries, keys)
        hidden = square * keys - square * (square + 1) // 2 if causal else 0
        return 1 - hidden / max(queries * keys, 1)
    visible = mask if mask.dtype == torch.bool else mask > _HIDDEN
    return _mean(visible.expand(*mask.shape[:-2], queries, keys).tril() if causal else visible)


def _mean(flags: Tensor) -> float:
    return int(flags.count_nonzero()) / max(flags.numel(), 1)


def _alive(scores: Tensor) -> float:
    return _mean((scores != 0) & (scores > _HIDDEN))


@attrs.frozen(eq=False)
class Mask:
    share: float


_NO_MASK = Mask(1)


@attrs.define(eq=False)
class Scores:
    """The result of one batched product. `read` has each mask under which it has been used."""

    number: int
    read: set[Mask] = attrs.Factory(set)

    @property
    def needed(self) -> float:
        return min(sum(mask.share for mask in self.read), 1) if self.read else 1


class Trace(NamedTuple):
    """A tensor depends on no scores after number `latest`, and is elementwise made of `scores`."""

    latest: int = 0
    scores: Mapping[Scores, Mask] = {}


class Masks:
    """Finds the pairs that a mask allows in attention that is written out.

    That is a batched product of two activations, some elementwise steps of which one is the mask,
    and a second product. All of it is charged for the share of the scores that the mask leaves.
    A mask that is drawn at random, or made from the scores themselves, spares none of them.

    It follows each tensor of a forward pass by its memory, so that views need no notice.
    """

    def __init__(self) -> None:
        self._traces = weakref.WeakKeyDictionary[torch.UntypedStorage, Trace]()
        self._count = 0

    def wants(self, name: str) -> bool:
        return bool(self._count) or name in ("bmm", "baddbmm")

    def follow(
        self, operator: Any, name: str, inputs: Sequence[Tensor], run: Callable[[], Any]
    ) -> tuple[Any, Callable[[], float]]:
        """Run an operator. Returns its result, and what gives its needed share after the pass."""
        traces = [self._traces.get(tensor.untyped_storage(), Trace()) for tensor in inputs]
        made_of: dict[Scores, Mask] = {}
        for scores, mask in (item for trace in traces for item in trace.scores.items()):
            if (other := made_of.setdefault(scores, mask)) is not mask:
                made_of[scores] = Mask(min(mask.share + other.share, 1))
        masked = self._masked(name, inputs, traces) if made_of else None
        before = 0 if masked is None else _alive(masked)
        result = run()
        outputs = [*dense(result if isinstance(result, tuple | list) else [result])]
        random = torch.Tag.nondeterministic_seeded in operator.tags
        latest = self._count if random else max((trace.latest for trace in traces), default=0)

        held = [(x, trace) for x, trace in zip(inputs, traces, strict=True) if trace.scores]
        elementwise = is_pointwise(name) or name in _CARRYING
        share = 1.0
        if elementwise and outputs and all(2 * x.numel() > outputs[0].numel() for x, _ in held):
            after = _alive(outputs[0]) if before else 0
            if 0 < after < before:
                made_of = {
                    scores: Mask(max(mask.share * after / before, after))
                    for scores, mask in made_of.items()
                }
        else:
            for tensor, trace in held:
                for scores, mask in trace.scores.items():
                    scores.read.add(mask)
                if (visible := max(mask.share for mask in trace.scores.values())) < 1:
                    share = min(share, max(visible, _alive(tensor)))
            made_of = {}
        if name in ("bmm", "baddbmm") and not any(map(_is_weight, inputs[-2:])):
            latest = self._count = self._count + 1
            added = Mask(_mean(~(inputs[0] <= _HIDDEN))) if name == "baddbmm" else _NO_MASK
            made_of = {Scores(latest): added}
        for output in outputs:
            self._traces[output.untyped_storage()] = Trace(latest, made_of)
        return result, lambda: share * max((scores.needed for scores in made_of), default=1)

    @staticmethod
    def _masked(name: str, inputs: Sequence[Tensor], traces: Sequence[Trace]) -> Tensor | None:
        """The scores to which this operator may be applying a mask."""
        pairs = list(zip(inputs, traces, strict=True))
        held = [(tensor, trace) for tensor, trace in pairs if trace.scores]
        if name not in _MASKING or len(held) != 1 or not held[0][0].is_floating_point():
            return None
        first = min(scores.number for scores in held[0][1].scores)
        masks = [(tensor, trace) for tensor, trace in pairs if tensor.ndim and not trace.scores]
        is_gate = name == "mul" and any(_is_gate(tensor) for tensor, _ in masks)
        if is_gate or any(trace.latest >= first for _, trace in masks):
            return None
        return held[0][0] if masks or name in ("tril", "triu") else None


class Gradients:
    """Knows at most how many entries of each tensor in a backward pass are not zero.

    Autograd spreads the gradient of a slice over zeros of the whole tensor's size, and adds that to
    the gradient so far. A loop over `x[:, t]` would so cost far more than one over `x.unbind(1)`,
    for the same arithmetic. So an addition is charged only where the slices have to overlap.
    """

    def __init__(self) -> None:
        self._filled = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    def follow(self, name: str, args: Sequence[Any], result: Any) -> float:
        """Note what an operator made. Returns the share of its arithmetic that was needed."""
        if not (outputs := [*dense([result])]):
            return 1
        memory, size = outputs[0].untyped_storage(), outputs[0].numel()
        if name in _ZEROS:
            self._filled[memory] = 0
        elif name in _SPREADING:
            terms = [x for x in dense(args) if x.is_floating_point()]
            if name != "add" or [x.numel() for x in terms] == [size, size]:
                filled = [*map(self._entries, terms)]
                self._filled[memory] = sum(filled)
                return max(sum(filled) - size, 0) / max(size, 1) if name == "add" else 1
            self._filled.pop(memory, None)
        else:
            self._filled.pop(memory, None)
        return 1

    def _entries(self, tensor: Tensor) -> int:
        return min(self._filled.get(tensor.untyped_storage(), tensor.numel()), tensor.numel())


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether any form of an operator is elementwise. torch tags only some of them."""
    packet = getattr(torch.ops.aten, name, None)
    forms = (getattr(packet, form) for form in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in form.tags for form in forms)


def dense(values: Sequence[Any]) -> Iterator[Tensor]:
    """The ordinary tensors among some arguments."""
    for value in values:
        if isinstance(value, Tensor):
            if value.layout == torch.strided and type(value) in (Tensor, nn.Parameter):
                yield value
        elif isinstance(value, list | tuple):
            yield from dense(value)


def _is_gate(factor: Tensor) -> bool:
    """The zeros of a learned factor are no mask, unless they are the whole of its upper half."""
    return factor.requires_grad and (factor.ndim < 2 or bool(factor.triu(1).any()))


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
