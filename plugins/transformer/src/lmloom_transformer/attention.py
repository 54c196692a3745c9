"""Attention: softmax(Q K^T / sqrt(d)) V in each head, over the positions up to the query's own."""

import abc

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom

Cache = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, time, head width]


class Attention(lmloom.Part):
    """Mixes positions. Any part of this kind will do; it need not import this class."""

    kind = "attention"

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint, heads: int) -> nn.Module:
        """A module like an encoder's: `forward(inputs, layout, state)` gives outputs and state."""


@attrs.frozen
class MultiHead(Attention):
    """Scaled dot-product attention in several heads, with rotary positions."""

    rotary_base: float = lmloom.option(10_000.0, "Sets the slowest rotation.", above=1)
    qk_norm: bool = lmloom.option(True, "Normalise queries and keys, which allows higher rates.")

    def build(self, blueprint: lmloom.Blueprint, heads: int) -> nn.Module:
        return SelfAttention(self, blueprint, heads)


class SelfAttention(nn.Module):
    def __init__(self, options: MultiHead, blueprint: lmloom.Blueprint, heads: int) -> None:
        super().__init__()
        width = blueprint.width
        self.heads, self.qk_norm = heads, options.qk_norm
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        nn.init.zeros_(self.output.weight)
        self.rotary = Rotary(width // heads, blueprint.context, options.rotary_base)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: Cache | None
    ) -> tuple[Tensor, Cache]:
        past = cache[0].shape[2] if cache else 0
        q, k, v = (  # each [batch, time, heads, head width]
            linear(x).unflatten(-1, (self.heads, -1))
            for linear in (self.query, self.key, self.value)
        )
        if self.qk_norm:
            q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])
        q, k, v = (
            t.to(v.dtype).transpose(1, 2) for t in (self.rotary(q, past), self.rotary(k, past), v)
        )
        if cache:
            k, v = torch.cat([cache[0], k], dim=2), torch.cat([cache[1], v], dim=2)
        return self.output(_attend(q, k, v).transpose(1, 2).flatten(2)), (k, v)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries in (1, keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1)
    # `is_causal` would align the first query with the first key, but these queries come last.
    visible = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)


class Rotary(nn.Module):
    """Turns each pair of features (i, i + half) by an angle that grows with the position."""

    def __init__(self, width: int, context: int, base: float) -> None:
        super().__init__()
        self.half_width = half = width // 2
        angles = torch.arange(context)[:, None, None] * base ** -(torch.arange(half) / half)
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, start: int) -> Tensor:
        span = slice(start, start + x.shape[1])  # x: [batch, time, heads, head width]
        if x.shape[-1] % 2:  # The last feature has no partner, and stays as it is.
            return torch.cat([self(x[..., :-1], start), x[..., -1:]], -1)
        return torch.addcmul(x * self.cos[span], x.roll(self.half_width, -1), self.sin[span])
