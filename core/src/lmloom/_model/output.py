"""The loss of the output layer, a few rows at a time, so that the logits never exist whole.

Each chunk's gradient is taken in the forward pass, while its logits are at hand. `SoftmaxLoss`
does that by hand, and `chunked_loss` by autograd, for any other loss.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._interfaces.regularizer import collecting
from lmloom._model.recomputation import recomputed
from lmloom._model.snapshot import BeforePass

HeadFunction = Callable[[Tensor], Tensor]
ChunkLoss = Callable[[Tensor, HeadFunction, slice], Tensor]
"""The summed loss of some rows, from their hidden states, the output layer and their place."""


# Logits in a chunk: few enough for a CPU to reuse their memory, and enough to keep a GPU busy.
_LOGITS = {"cpu": 2**21, "cuda": 2**28}
_SMALLEST = 1e-30  # A smaller probability may have lost its digits.


def row_chunks(hidden: Tensor, vocab_size: int) -> list[slice]:
    """The rows of `hidden`, in chunks whose logits suit its device."""
    rows = max(_LOGITS.get(hidden.device.type, 2**24) // vocab_size, 128)
    if not hidden.is_cpu:  # A power of two fills a GPU's tiles, and divides most batches evenly.
        rows = 1 << (rows.bit_length() - 1)
    return [slice(start, start + rows) for start in range(0, max(len(hidden), 1), rows)]


def map_chunks(
    function: Callable[[Tensor, slice], Tensor],
    chunks: list[slice],
    hidden: Tensor,
    modules: Sequence[nn.Module],
) -> list[Tensor]:
    """`function(hidden[rows], rows)` for each chunk. It may change the state of `modules`.

    The logits of several chunks are not kept, and are made again for the gradient.
    """
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return [function(hidden[rows], rows) for rows in chunks]
    refusal = "a function of the logits cannot be run again for its gradient."
    return [recomputed(function, modules, refusal, hidden[rows], rows) for rows in chunks]


def chunked_loss(
    loss: ChunkLoss,
    chunks: list[slice],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    modules: Sequence[nn.Module],
) -> Tensor:
    """The sum of any `loss` over `hidden`, [rows, width]. It may change the state of `modules`."""
    if len(chunks) > 1 and torch.is_grad_enabled():
        before = BeforePass(hidden.device, *modules)
        with contextlib.suppress(_NeedsAutograd), collecting(pass_on=1):
            return _early_loss(loss, chunks, hidden, weight, bias)
        before.restore()

    def by_autograd(chunk: Tensor, rows: slice) -> Tensor:
        return loss(chunk, lambda vectors: F.linear(vectors, weight, bias), rows)

    return torch.stack(map_chunks(by_autograd, chunks, hidden, modules)).sum()


class _NeedsAutograd(Exception):
    """The gradient of a chunk cannot be taken ahead of the backward pass."""


def _early_loss(
    loss: ChunkLoss, chunks: list[slice], hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The sum of `loss`, with its gradient by every weight that it uses. Nothing is done twice."""
    head, start = _AccumulatingHead(weight, bias), torch._C._autograd._get_sequence_nr()
    hidden_gradient, others = torch.empty_like(hidden), dict[Tensor, Tensor]()
    total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
    for rows in chunks:
        chunk = hidden.detach()[rows].requires_grad_()
        value = loss(chunk, head, rows)
        leaves = [leaf for leaf in _leaves(value, start) if leaf is not chunk]
        gradients = head.differentiate(value, [chunk, *leaves])
        hidden_gradient[rows] = gradients[0]
        for leaf, gradient in zip(leaves, gradients[1:], strict=True):
            others[leaf] = others[leaf] + gradient if leaf in others else gradient
        total += value.detach()
        # Whatever outlives a chunk, however small, can keep malloc from reusing its logits.
        del chunk, value, gradients
    known = [hidden_gradient, head.weight_gradient, head.bias_gradient, *others.values()]
    attach: Callable[..., Tensor] = _KnownGradient.apply
    return attach(total, known, hidden, weight, bias, *others)


def _leaves(value: Tensor, start: int) -> list[Tensor]:
    """The weights in the graph of `value`, which may have no node from before the `start`."""
    if value.grad_fn is None:
        raise _NeedsAutograd
    nodes: list[Any] = [value.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if not hasattr(node, "variable") and node._sequence_nr() < start:
            raise _NeedsAutograd
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


class _ScaledOnTheWayBack(torch.autograd.Function):
    """A scalar function that saves its gradients, by its third argument and on, in `forward`."""

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise LmloomError(
                "model.loss has no second derivative, which create_graph=True asks for. Make the "
                "loss from model.token_log_probs or model.map_logits, which have one."
            )
        return None, None, *(None if g is None else g * scale for g in ctx.saved_tensors)


class _KnownGradient(_ScaledOnTheWayBack):
    @staticmethod
    def forward(
        ctx: Any, total: Tensor, gradients: Sequence[Tensor | None], *inputs: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(*gradients)
        return total.clone()


class SoftmaxLoss(_ScaledOnTheWayBack):
    """The summed cross-entropy of the softmax. Its gradient is p, less one at the target.

    Autograd would pass over each chunk of logits six times to find that, and on a CPU those passes
    take longer than the matrix products.
    """

    @staticmethod
    def forward(
        ctx: Any,
        targets: Tensor,
        chunks: list[slice],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        head, hidden_gradient = _AccumulatingHead(weight, bias), torch.empty_like(hidden)
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for rows in chunks:
            logits, ids = F.linear(hidden[rows], head.weight, head.bias), targets[rows]
            probabilities = torch.softmax(logits, -1, out=logits)
            places = torch.arange(len(ids)), ids
            right = probabilities[places]
            if right.min() > _SMALLEST:
                total -= right.to(total.dtype).log().sum()
            else:
                logits = F.linear(hidden[rows], head.weight, head.bias)
                total += F.cross_entropy(logits.to(total.dtype), ids, reduction="sum")
            gradient = probabilities.index_put_(places, right - 1)
            hidden_gradient[rows] = gradient @ head.weight
            head.accumulate(hidden[rows], gradient)
            del logits, probabilities, gradient  # so that malloc can use their memory again
        ctx.save_for_backward(hidden_gradient, head.weight_gradient, head.bias_gradient)
        return total


class _AccumulatingHead:
    """An output layer that sums its gradients in place. Autograd would allocate them per chunk."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        if torch.is_autocast_enabled(weight.device.type):  # Cast once, not for each chunk.
            self.weight = self.weight.to(torch.get_autocast_dtype(weight.device.type))
        self.weight_gradient = torch.zeros_like(weight) if weight.requires_grad else None
        self.bias_gradient = None if bias is None else torch.zeros_like(bias)
        self._is_due = False

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self.weight, self.bias)
        if logits.requires_grad:
            logits.register_hook(functools.partial(self._on_gradient, hidden.detach()))
        elif torch.is_grad_enabled():  # The matrix is owed a gradient, and no hook would hear it.
            raise _NeedsAutograd
        return logits

    def differentiate(self, value: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._is_due = True
        gradients = torch.autograd.grad(value, inputs, materialize_grads=True)
        self._is_due = False
        return gradients

    def _on_gradient(self, hidden: Tensor, gradient: Tensor | None) -> None:
        if not self._is_due:  # The loss is taking a gradient of its own.
            raise _NeedsAutograd
        if gradient is not None:
            self.accumulate(hidden, gradient)

    def accumulate(self, hidden: Tensor, gradient: Tensor) -> None:
        hidden, gradient = hidden.flatten(0, -2).to(gradient.dtype), gradient.flatten(0, -2)
        if self.weight_gradient is not None:
            if gradient.dtype == self.weight_gradient.dtype:
                self.weight_gradient.addmm_(gradient.T, hidden)
            else:
                self.weight_gradient += gradient.T @ hidden
        if self.bias_gradient is not None:
            self.bias_gradient += gradient.sum(0)
