"""Normalisation as a regularizer, at any site of any model."""

import math
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor, nn

import lmloom

_WHERE = 'Where: "embedding", "output" or the encoder\'s own.'
# A saturated unit hardly varies in training, and must not blow up when it does.
_BATCH_EPSILON = 1e-3


@attrs.frozen
class LayerNorm(lmloom.Regularizer):
    """Gives each position's features mean 0 and variance 1, then a learned gain and bias."""

    sites: tuple[str, ...] = lmloom.option(("output",), _WHERE)

    def build(self, site: str, width: int) -> nn.Module:
        return AcrossFeatures(width)

    def bound(self, module: nn.Module, norm: float) -> float:
        gain, bias = module.parameters()
        return math.sqrt(len(gain)) * gain.abs().max().item() + float(bias.detach().norm())


class AcrossFeatures(nn.LayerNorm):
    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:  # type: ignore[override]
        return super().forward(x)


@attrs.frozen
class BatchNorm(lmloom.Regularizer):
    """Gives each feature mean 0 and variance 1 across the batch, then a learned gain and bias.

    In training, a position's statistics are of all rows up to that position, without padding, so
    that nothing leaks from the future. Evaluation uses their running averages.
    """

    sites: tuple[str, ...] = lmloom.option(("output",), _WHERE)
    momentum: float = lmloom.option(0.1, "Each batch's share in the averages.", above=0, at_most=1)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        """One norm takes a token to another row, whose prompt looks ahead, and a second back."""
        running_text = spec.data and not isinstance(spec.data, lmloom.ExampleData)
        if spec.encoder.direction != "prefix" or spec.head.outputs != "tokens" or running_text:
            return
        sites = {
            site for norm in spec.regularizer if isinstance(norm, BatchNorm) for site in norm.sites
        }
        inner, deep = sites - {"embedding", "output"}, getattr(spec.encoder, "layers", 2) > 1
        if (inner and deep) or ("embedding" in sites and len(sites) > 1):
            yield (
                'with direction = "prefix", batch statistics on both sides of an attention layer '
                'let a row see its own future. Use sites = ["output"], or layer-norm.'
            )

    def build(self, site: str, width: int) -> nn.Module:
        return AcrossBatch(width, self.momentum)

    def bound(self, module: nn.Module, norm: float) -> float:
        assert isinstance(module, AcrossBatch)
        scale = module.weight * (module.variance + _BATCH_EPSILON).rsqrt()
        shift = (module.bias - scale * module.mean).detach()
        return norm * scale.abs().max().item() + float(shift.norm())


class AcrossBatch(nn.Module):
    def __init__(self, width: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.mean, self.variance = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        x = x.to(self.weight.dtype)  # x: [batch, time, width]
        mean, variance = self._so_far(x, layout) if self.training else (self.mean, self.variance)
        return (x - mean) * (variance + _BATCH_EPSILON).rsqrt() * self.weight + self.bias

    def _so_far(self, x: Tensor, layout: lmloom.Layout) -> tuple[Tensor, Tensor]:
        real = torch.ones_like(x[..., :1]) if layout.real is None else layout.real[..., None]
        centre = x[:, 0].mean(0).detach()  # Squares about a nearby point lose less to rounding.
        offsets, count = (x - centre) * real, real.sum(0).cumsum(0)
        shift = offsets.sum(0).cumsum(0) / count
        variance = (offsets.square().sum(0).cumsum(0) / count - shift.square()).clamp(min=0)
        with torch.no_grad():
            self.mean.lerp_(centre + shift[-1], self.momentum)
            self.variance.lerp_(variance[-1], self.momentum)
        return centre + shift, variance
