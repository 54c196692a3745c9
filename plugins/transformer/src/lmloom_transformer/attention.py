"""Attention: softmax(Q K^T / sqrt(d)) V in each head."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_transformer.positions import Rotary

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer

Cache = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, time, head width]

_SPARE = 64  # positions


class Attention(lmloom.Part):
    """Mixes positions. Any part of this kind will do; it need not import this class."""

    kind = "attention"

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        """A module like an encoder's: `forward(inputs, layout, state)` gives outputs and state.

        It honours the transformer's `heads` and `direction`, and `positions` if they are rotary.
        """


@attrs.frozen
class MultiHead(Attention):
    """Scaled dot-product attention in several heads."""

    rotary_base: float = lmloom.option(10_000.0, "Sets the slowest rotation.", above=1)
    qk_norm: bool = lmloom.option(True, "Normalise queries and keys, which allows higher rates.")
    kv_heads: int | None = lmloom.option(
        None, "Fewer heads of keys and values, each shared by a group of queries.", at_least=1
    )
    bias: bool = lmloom.option(False, "The four linear maps add a bias.")

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return SelfAttention(self, blueprint, transformer)


class SelfAttention(nn.Module):
    def __init__(self, options: MultiHead, blueprint: lmloom.Blueprint, host: Transformer) -> None:
        super().__init__()
        width, self.head_width = blueprint.width, blueprint.width // host.heads
        if host.heads % (kv_heads := options.kv_heads or host.heads):
            raise lmloom.LmloomError(f"kv_heads = {kv_heads} does not divide {host.heads} heads")
        self.direction, self.qk_norm = host.direction, options.qk_norm
        shared = kv_heads * self.head_width
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, size, options.bias) for size in (width, shared, shared, width)
        )
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)
        self.rotary = None
        if host.positions == "rotary":
            self.rotary = Rotary(self.head_width, blueprint.context, options.rotary_base)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: Cache | None
    ) -> tuple[Tensor, Cache | None]:
        by_head = (-1, self.head_width)  # q, k and v: [batch, time, heads, head width]
        q, k, v = (m(x).unflatten(-1, by_head) for m in (self.query, self.key, self.value))
        if self.qk_norm:
            q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])
        if self.rotary:
            past = cache[0].shape[2] if cache else 0
            q, k = self.rotary(q, past), self.rotary(k, past)
        if q.dtype != v.dtype:  # Under autocast, norms and rotations come back wider.
            q, k = q.to(v.dtype), k.to(v.dtype)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache:
            k, v = _appended(cache[0], k), _appended(cache[1], v)
        if self.direction == "bidirectional":
            mixed, cache = _bidirectional_attention(q, k, v, layout.real), None
        else:
            prefix = layout.prefix if self.direction == "prefix" else None
            mixed, cache = _causal_attention(q, k, v, prefix), (k, v)
        return self.output(mixed.transpose(1, 2).flatten(2)), cache


def _appended(old: Tensor, new: Tensor) -> Tensor:
    """As `torch.cat` along time, but into spare capacity, so that a token does not copy the cache.

    The cache is preallocated. If two continuations share it, the first writes in place and the
    second gets a copy.
    """
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return torch.cat([old, new], dim=2)
    batch, heads, past, width = old.shape
    unclaimed, time = getattr(old, "buffer", []), past + new.shape[2]
    if not unclaimed or (buffer := unclaimed.pop()).shape[2] < time:
        buffer = new.new_empty(batch, heads, time + _SPARE, width)
        buffer[:, :, :past] = old
    buffer[:, :, past:time] = new
    joined: Tensor = buffer[:, :, :time]
    vars(joined)["buffer"] = [buffer]
    return joined


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
    """Each query sees the keys up to its own, and those of the first `prefix` queries."""
    queries, keys = q.shape[2], k.shape[2]
    if queries == 1 or (queries == keys and prefix is None):
        return _attend(q, k, v, None, causal=queries > 1)
    # `is_causal` would align the first query with the first key, but these queries come last.
    visible = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if prefix is not None:
        places = torch.arange(queries - keys, queries, device=q.device)
        visible = visible | (places < prefix[:, None, None, None])
    return _attend(q, k, v, visible)


def _bidirectional_attention(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None) -> Tensor:
    return _attend(q, k, v, None if real is None else real[:, None, None])


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool = False
) -> Tensor:
    # On a GPU only flash attention shares heads, and it takes neither float32 nor a mask. torch
    # would fall back on a kernel whose memory is quadratic.
    group = q.shape[1] // k.shape[1]
    if group > 1 and not q.is_cpu and (q.dtype == torch.float32 or visible is not None):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, enable_gqa=group > 1)
