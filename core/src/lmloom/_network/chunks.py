"""The output layer a few rows at a time, so that tokens x vocabulary never exists whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HeadFunction = Callable[[Tensor], Tensor]
ChunkLoss = Callable[[Tensor, HeadFunction, slice], Tensor]
"""The summed loss of some rows, from their hidden states, the output layer and their place."""


# Logits in a chunk: few enough for a CPU to reuse their memory, and enough to keep a GPU busy.
_LOGITS = {"cpu": 2**21, "cuda": 2**28}


def row_chunks(hidden: Tensor, vocab_size: int) -> list[slice]:
    rows = max(_LOGITS.get(hidden.device.type, 2**24) // vocab_size, 128)
    if not hidden.is_cpu:  # A power of two fills a GPU's tiles, and divides most batches evenly.
        rows = 1 << (rows.bit_length() - 1)
    return [slice(start, start + rows) for start in range(0, max(len(hidden), 1), rows)]


def chunked_loss(
    loss: ChunkLoss,
    chunks: list[slice],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    others: Sequence[Tensor],
) -> Tensor:
    """The sum of `loss` over `hidden`, [rows, width]. `others` are any other weights it uses."""
    if len(chunks) > 1 and torch.is_grad_enabled():
        differentiate: Callable[..., Tensor] = _EarlyGradient.apply
        return differentiate(loss, chunks, hidden, weight, bias, *others)
    losses = [loss(hidden[rows], lambda h: F.linear(h, weight, bias), rows) for rows in chunks]
    return torch.stack(losses).sum()


class _EarlyGradient(torch.autograd.Function):
    """Differentiates each chunk in the forward pass, while its logits are at hand.

    That works because the result is a scalar: the backward pass has only to scale the gradients.
    Unlike checkpointing, it computes nothing twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        loss: ChunkLoss,
        chunks: list[slice],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *others: Tensor,
    ) -> Tensor:
        head = _AccumulatingHead(weight, bias)
        hidden_gradient = torch.empty_like(hidden)
        other_gradients = [torch.zeros_like(other) for other in others]
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for rows in chunks:
            with torch.enable_grad():
                chunk = hidden[rows].detach().requires_grad_()
                value = loss(chunk, head, rows)
            gradients = torch.autograd.grad(value, [chunk, *others], materialize_grads=True)
            hidden_gradient[rows] = gradients[0]
            for so_far, gradient in zip(other_gradients, gradients[1:], strict=True):
                so_far += gradient
            total += value
            # Whatever outlives a chunk, however small, can keep malloc from reusing its logits.
            del chunk, value, gradients
        ctx.save_for_backward(
            hidden_gradient, head.weight_gradient, head.bias_gradient, *other_gradients
        )
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if g is None else g * scale for g in ctx.saved_tensors)


class _AccumulatingHead:
    """An output layer that sums its gradients in place. Autograd would allocate them per chunk."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        if torch.is_autocast_enabled(weight.device.type):  # Cast once, not for each chunk.
            self.weight = self.weight.to(torch.get_autocast_dtype(weight.device.type))
        self.weight_gradient = torch.zeros_like(weight)
        self.bias_gradient = None if bias is None else torch.zeros_like(bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self.weight, self.bias)
        logits.register_hook(lambda gradient: self._accumulate(hidden.detach(), gradient))
        return logits

    def _accumulate(self, hidden: Tensor, gradient: Tensor) -> None:
        hidden, gradient = hidden.flatten(0, -2).to(gradient.dtype), gradient.flatten(0, -2)
        if gradient.dtype == self.weight_gradient.dtype:
            self.weight_gradient.addmm_(gradient.T, hidden)
        else:
            self.weight_gradient += gradient.T @ hidden
        if self.bias_gradient is not None:
            self.bias_gradient += gradient.sum(0)
