"""The arithmetic of alpha-entmax: p = max((alpha - 1) z - tau, 0) ^ (1 / (alpha - 1)).

p maximises p . z + H(p) over the simplex, where H(p) = (1 - sum p^alpha) / (alpha (alpha - 1)).
The loss against a distribution q is that maximum less q . z + H(q), and its gradient is p - q.
"""

from typing import Any

import torch
from torch import Tensor

_FIRST_GUESS = 32  # entries among which the support is sought first


def entropy(p: Tensor, alpha: float) -> Tensor:
    return (1 - p.pow(alpha).sum(-1)) / (alpha * (alpha - 1))


def solve(logits: Tensor, alpha: float, size: int = _FIRST_GUESS) -> tuple[Tensor, Tensor, Tensor]:
    """p for [rows, classes], and the maximum in two parts: the largest logit, and the rest.

    The support is usually a few entries, so it is sought among the `size` largest. A row is exact
    if the last of those gets nothing, and is otherwise solved again with more.
    """
    if 4 * size > logits.shape[-1]:
        return _solve_among(logits, alpha)
    top, places = logits.topk(size)
    values, largest, rest = _solve_among(top, alpha)
    p = torch.zeros_like(logits).scatter_(-1, places, values)
    if (wider := values[:, -1] > 0).any():
        p[wider], _, rest[wider] = solve(logits[wider], alpha, 8 * size)
    return p, largest, rest


def _solve_among(logits: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    largest = logits.amax(-1, keepdim=True)
    # Nothing further below the largest can be in the support. A row of -inf becomes a tie.
    shifted = (logits - largest).masked_fill_(largest.isneginf(), 0).clamp_(min=-2 / (alpha - 1))
    scaled, power = shifted * (alpha - 1), 1 / (alpha - 1)
    p = (scaled - _threshold(scaled, power)).clamp(min=0).pow(power)
    p /= p.sum(-1, keepdim=True)
    return p, largest, (p * shifted).sum(-1) + entropy(p, alpha)


def _threshold(scaled: Tensor, power: float) -> Tensor:
    """The tau at which max(scaled - tau, 0) has a `power`-norm of 1, to the last bit.

    That norm is convex in tau and nearly straight, so from the left Newton's method rises to the
    root in a few steps, needs no sort, and ends when it no longer moves.
    """
    tau = torch.full_like(scaled[:, :1], -1)
    for _ in range(100):
        gaps = (scaled - tau).clamp_(min=0)
        slopes = gaps.sign() if power == 1 else gaps.pow(power - 1)
        total = (slopes * gaps).sum(-1, keepdim=True)
        step = (total - total.pow(1 - 1 / power)) / slopes.sum(-1, keepdim=True)
        before, tau = tau, tau + step.nan_to_num(0).clamp(min=0)
        if torch.equal(before, tau):
            break
    return tau


class Probabilities(torch.autograd.Function):
    """With s = p^(2 - alpha) on the support, the Jacobian is diag(s) - s s^T / sum(s)."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, alpha: float) -> Tensor:
        p = solve(logits, alpha)[0]
        ctx.alpha = alpha
        ctx.save_for_backward(p)
        return p

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (p,) = ctx.saved_tensors
        s = p.sign() if ctx.alpha == 2 else p.pow(2 - ctx.alpha)
        weighted = s * gradient.masked_fill(p == 0, 0)
        return weighted - s * (weighted.sum(-1, keepdim=True) / s.sum(-1, keepdim=True)), None


class Loss(torch.autograd.Function):
    """`targets` are ids, [rows], or distributions. No gradient goes to them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, alpha: float) -> Tensor:
        p, largest, rest = solve(logits, alpha)
        if targets.is_floating_point():
            shifted = (logits - largest).masked_fill_(targets == 0, 0)
            reached = (targets * shifted).sum(-1) + entropy(targets, alpha)
            p -= targets
        else:
            reached = (logits.gather(-1, targets[:, None]) - largest)[:, 0]
            p.scatter_add_(-1, targets[:, None], torch.full_like(largest, -1))
        ctx.save_for_backward(p)
        return rest - reached.masked_fill(largest[:, 0].isneginf(), 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient[:, None], None, None
