"""softmax(Q K^T / sqrt(d)) V, with the positions, the mods, the masks and the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_transformer.cache import Cache, appended, written
from lmloom_transformer.mods import HOOKS, AttentionMod, Heads
from lmloom_transformer.rotary import BASE, Rotary
from lmloom_transformer.tiles import Tile, over_capacity, tiles

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer

HONOURED = ("positions", "documents", "capacity")


class DotProduct(nn.Module):
    """All of attention between its linear maps. The keywords are the options of "multi-head".

    An attention part that hands it queries, keys and values honours "positions", "documents" and
    "capacity". `heads` has their sizes, and `scale` multiplies the scores. `rotary_base` is for
    a part that turns by a base of its own, in place of the default `positions.base`.
    """

    def __init__(
        self,
        blueprint: lmloom.Blueprint,
        transformer: Transformer,
        *,
        kv_heads: int | None = None,
        head_width: int | None = None,
        window: int | None = None,
        scale: float | None = None,
        mods: Sequence[AttentionMod] = (),
        rotary_base: float = BASE,
    ) -> None:
        super().__init__()
        self.heads = heads = Heads(
            count=transformer.heads,
            kv_count=kv_heads or transformer.heads,
            width=head_width or blueprint.width // transformer.heads,
            direction=transformer.direction,
        )
        if heads.count % heads.kv_count:
            raise lmloom.LmloomError(f"kv_heads = {kv_heads} does not divide {heads.count} heads")
        self.window, self.scale = window, scale or 1 / math.sqrt(heads.width)

        positions = transformer.positions_at(blueprint.layer)
        if isinstance(positions, Rotary) and rotary_base not in (BASE, positions.base):
            if positions.base != BASE:
                raise lmloom.LmloomError(
                    f"the attention's rotary_base = {rotary_base:.10g} and positions.base = "
                    f"{positions.base:.10g} are the same setting. Leave one out."
                )
            positions = attrs.evolve(positions, base=rotary_base)
        built = {str(i): _built(mod, blueprint, heads) for i, mod in enumerate(mods)}
        built["positions"] = _built(positions, blueprint, heads)
        self.mods = nn.ModuleDict({k: v for k, v in built.items() if isinstance(v, nn.Module)})
        self.having = {hook: [m for m in built.values() if hasattr(m, hook)] for hook in HOOKS}
        if len(self.having["softmax"]) > 1:
            raise lmloom.LmloomError("attention.mods: only one mod can replace the softmax")
        self.needs_scores = bool(self.having["score_mod"] or self.having["softmax"])
        self.needs_tiles = self.needs_scores or bool(
            self.having["score_bias"] or self.having["mask_mod"]
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: lmloom.Layout, cache: Cache | None
    ) -> tuple[Tensor, Cache | None]:
        """`q`, `k`, `v` and the result are [batch, time, heads, head width]. They come from `x`."""
        time, past, dtype = q.shape[1], cache[0].shape[2] if cache else 0, v.dtype
        if layout.positions is None or layout.positions.shape[1] != time:
            positions = torch.arange(past, past + time, device=q.device)[None]
            layout = attrs.evolve(layout, positions=positions)
        for mod in self.having["qkv_mod"]:
            q, k, v = mod.qkv_mod(q, k, v, x, layout)
        if not q.dtype == k.dtype == v.dtype == dtype:  # Under autocast, some come back wider.
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache and layout.capacity:
            assert layout.positions is not None
            places = layout.positions, layout.capacity
            k, v = written(cache[0], k, *places), written(cache[1], v, *places)
            tile = over_capacity(layout, layout.capacity, self.window)
            mixed = self._attend_in(tile, q, k, v).transpose(1, 2)
        else:
            k, v = (appended(cache[0], k), appended(cache[1], v)) if cache else (k, v)
            mixed = self._attend(q, k, v, layout).transpose(1, 2)
        for mod in self.having["output_mod"]:
            mixed = mod.output_mod(mixed, x, layout)
        return mixed, None if self.heads.direction == "bidirectional" else (k, v)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: lmloom.Layout) -> Tensor:
        queries, keys, direction = q.shape[2], k.shape[2], self.heads.direction
        window = self.window if self.window and self.window < keys else None
        if not (self.needs_tiles or window or layout.documents is not None):
            if direction == "bidirectional":
                real = None if layout.real is None else layout.real[:, None, None]
                return self._fused(q, k, v, real)
            # `is_causal` aligns the first query with the first key, so it cannot follow a cache.
            if queries == 1 or (
                queries == keys and (direction == "causal" or layout.prefix is None)
            ):
                return self._fused(q, k, v, None, causal=queries > 1)
        assert layout.positions is not None
        mixed = [
            self._attend_in(tile, q[:, :, tile.queries], k[:, :, tile.keys], v[:, :, tile.keys])
            for tile in tiles(layout, layout.positions, keys - queries, direction, window)
        ]
        return torch.cat(mixed, 2) if len(mixed) > 1 else mixed[0]

    def _attend_in(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.needs_tiles:
            return self._fused(q, k, v, tile.visible)
        b = torch.arange(q.shape[0], device=q.device)[:, None, None, None]
        h = torch.arange(q.shape[1], device=q.device)[None, :, None, None]
        where, visible = (b, h, tile.query_positions, tile.key_positions), tile.visible
        for mod in self.having["mask_mod"]:
            visible = visible & mod.mask_mod(*where)
        biases = [mod.score_bias(*where) for mod in self.having["score_bias"]]
        if not self.needs_scores:
            bias = sum(biases[1:], biases[0]).to(q.dtype) if biases else None
            return self._fused(q, k, v, visible if bias is None else bias.where(visible, -math.inf))

        scores = _by_group(q, k.mT).to(torch.promote_types(q.dtype, torch.float32)) * self.scale
        scores = sum(biases, scores)
        for mod in self.having["score_mod"]:
            scores = mod.score_mod(scores, *where)
        # A query that sees no key gets zeros, by way of finite scores.
        scores = scores.masked_fill(~visible & visible.any(-1, keepdim=True), -math.inf)
        own = self.having["softmax"]
        weights: Tensor = own[0].softmax(scores) if own else scores.softmax(-1)
        return _by_group(weights.where(visible, 0).to(v.dtype), v)

    def _fused(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        if q.is_cpu and q.dtype == torch.bfloat16 and torch.is_grad_enabled():
            # There the gradient takes ten times as long in bfloat16.
            with torch.autocast("cpu", enabled=False):
                mask = mask.float() if mask is not None and mask.is_floating_point() else mask
                return self._fused(q.float(), k.float(), v.float(), mask, causal).to(q.dtype)
        if (
            q.shape[2] == 1
            and k.shape[1] < q.shape[1]
            and mask is not None
            and mask.shape[-3:-2] == (1,)
        ):
            as_queries = q.reshape(*k.shape[:2], -1, q.shape[3])  # A group shares keys and mask.
            return self._fused(as_queries, k, v, mask).reshape(*q.shape[:3], -1)
        # On a GPU only flash attention shares heads, and it takes neither float32 nor a mask. torch
        # would fall back on a kernel whose memory is quadratic.
        if not q.is_cpu and (q.dtype == torch.float32 or mask is not None):
            k, v = _unshared(k, q), _unshared(v, q)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=self.scale, enable_gqa=k.shape[1] < q.shape[1]
        )


def _built(part: Any, blueprint: lmloom.Blueprint, heads: Heads) -> Any:
    mod = part.build(blueprint, heads) if hasattr(part, "build") else part
    if part.kind == AttentionMod.kind and not any(hasattr(mod, hook) for hook in HOOKS):
        raise lmloom.LmloomError(
            f"{type(part).__name__} would do nothing. It needs one of {', '.join(HOOKS)}."
        )
    return mod


def _by_group(own: Tensor, shared: Tensor) -> Tensor:
    """The product of each head of `own` with the head of `shared` that serves its group."""
    products = own.reshape(*shared.shape[:2], -1, own.shape[3]) @ shared
    return products.view(*own.shape[:3], -1)


def _unshared(shared: Tensor, q: Tensor) -> Tensor:
    """A copy of a head of keys or values for each query in its group."""
    group = q.shape[1] // shared.shape[1]
    return shared.repeat_interleave(group, 1) if group > 1 else shared
