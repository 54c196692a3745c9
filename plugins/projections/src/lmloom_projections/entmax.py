"""Projections that can give a symbol probability exactly zero.

In alpha-entmax, p = max((alpha - 1) z - tau, 0) ^ (1 / (alpha - 1)).
p maximises p . z + H(p) over the simplex, where H(p) = (1 - sum p^alpha) / (alpha (alpha - 1)).
The loss against a distribution q is that maximum less q . z + H(q), and its gradient is p - q.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom

_FIRST_GUESS = 32  # entries among which the support is sought first


@attrs.frozen
class Entmax(lmloom.Projection):
    """alpha-entmax, exact. It is softmax at alpha = 1, sparse above, and sparsemax at 2.

    The right token may get nothing, which makes the perplexity infinite. So it trains on a loss of
    its own, checkpoints follow that, and `eval` adds figures that stay finite.
    """

    alpha: float = lmloom.option(1.5, "Higher is sparser.", at_least=1, at_most=2)
    epsilon: float = lmloom.option(1e-5, "Added to each probability for ε-perplexity.", above=0)

    def log_probs(self, logits: Tensor) -> Tensor:
        if self.alpha == 1:
            return logits.log_softmax(-1)
        p = _probabilities(_rows(logits), self.alpha).view(logits.shape)
        return p.masked_fill(p == 0, 1).log().masked_fill(p == 0, -math.inf)  # 1 keeps out 0 / 0

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.alpha == 1:
            own_entropy = torch.special.entr(targets).sum(-1) if targets.is_floating_point() else 0
            return super().loss(logits, targets) - own_entropy
        targets = _rows(targets) if targets.is_floating_point() else targets.flatten()
        return _loss(_rows(logits), targets, self.alpha).view(logits.shape[:-1])

    def measure(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        log_probs, entr = self.log_probs(logits), torch.special.entr
        nats = -log_probs.gather(-1, targets[:, None])[:, 0]
        p, right = log_probs.exp(), (-nats).exp()
        smoothed = (right + self.epsilon) / (1 + self.epsilon * p.shape[-1])
        # Of the divergence from the one-hot, the wrong symbols' terms sum to (1 - right) ln 2 / 2.
        divergence = entr((1 + right) / 2) - entr(right) / 2 + (1 - right) * math.log(2) / 2
        return {
            "nats": nats.sum(),
            "zeros": nats.isinf().sum(),
            "projection_loss": self.loss(logits, targets).sum(),
            "epsilon_nats": -smoothed.log().sum(),
            "sparsemax_score": (right + (1 - p.square().sum(-1)) / 2).sum(),
            "jensen_shannon": divergence.sum(),
        }

    def figure_directions(self) -> Mapping[str, str]:
        return {
            **super().figure_directions(),
            "epsilon_perplexity": "lower",
            "jensen_shannon": "lower",
        }

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        return super().figures(totals) | {
            "epsilon_perplexity": math.exp(totals["epsilon_nats"] / totals["rows"]),
            "jensen_shannon": totals["jensen_shannon"] / totals["rows"],
        }

    def log_odds_bound(self, gaps: Tensor) -> Tensor:
        return gaps if self.alpha == 1 else super().log_odds_bound(gaps)


@attrs.frozen
class Sparsemax(Entmax):
    """The point of the simplex nearest to the logits: max(x - threshold, 0). It is 2-entmax."""

    alpha: float = attrs.field(default=2.0, init=False, repr=False)


def _rows(values: Tensor) -> Tensor:
    """Half precision cannot place a threshold, so it is widened."""
    return values.reshape(-1, values.shape[-1]).to(torch.promote_types(values.dtype, torch.float32))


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


_probabilities: Callable[..., Tensor] = Probabilities.apply
_loss: Callable[..., Tensor] = Loss.apply
