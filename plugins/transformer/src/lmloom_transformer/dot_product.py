"""softmax(Q K^T / sqrt(d)) V, with the positions, the mods, the masks and the cache."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_transformer.cache import Cache, Reach, extended, tokens_seen
from lmloom_transformer.masks import Tile, tiles
from lmloom_transformer.mods import HOOKS, AttentionMod, Heads
from lmloom_transformer.positions import BASE, Rotary, Rotation

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer

Expand = Callable[[Tensor], tuple[Tensor, Tensor]]
Absorb = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]

_NO_VALUES = (
    "encoder.positions: these change attention's values or outputs, and this attention gives "
    "positions only the `rotary_width` of its queries and keys. Choose other positions."
)


class Shared(NamedTuple):
    """What a layer leaves in `layout.memo` for later ones that use its keys and values."""

    k: Tensor  # Both are of the new tokens, before any mod.
    v: Tensor
    positions: Tensor | None
    caches: str | None  # Layers for which this is equal would have equal caches.
    reach: Reach | None  # None in a first pass


class DotProduct(nn.Module):
    """All of attention between its linear maps. Most keywords are the options of "multi-head".

    An attention part that hands it queries, keys and values honours "positions", "documents" and
    "capacity". `heads` has their sizes, and `scale` multiplies the scores. `rotary_base` is for
    a part that turns by a base of its own, unless the spec sets `positions.base`. With
    `rotary_width`, the part itself has so many features turned, by `turn`. Layers with one name
    for `share` can use the same keys and values. `value_width` tells the mods of values that are
    not as wide as the keys.
    """

    _observer: Callable[[Tensor], None] | None = None

    def __init__(
        self,
        blueprint: lmloom.Blueprint,
        transformer: Transformer,
        *,
        kv_heads: int | None = None,
        head_width: int | None = None,
        value_width: int | None = None,
        window: int | None = None,
        scale: float | None = None,
        mods: Sequence[AttentionMod] = (),
        rotary_base: float = BASE,
        rotary_width: int | None = None,
        share: str | None = None,
    ) -> None:
        super().__init__()
        head_width = head_width or blueprint.width // transformer.heads
        self.heads = heads = Heads(
            count=transformer.heads,
            kv_count=kv_heads or transformer.heads,
            width=head_width,
            value_width=value_width or head_width,
            direction=transformer.direction,
        )
        if heads.count % heads.kv_count:
            raise lmloom.LmloomError(f"kv_heads = {kv_heads} does not divide {heads.count} heads")
        self.window, self.scale = window, scale or 1 / math.sqrt(heads.width)

        positions = transformer.positions_at(blueprint.layer)
        if isinstance(positions, Rotary) and positions.base is None:
            positions = attrs.evolve(positions, base=rotary_base)
        built = {str(i): _built(mod, blueprint, heads) for i, mod in enumerate(mods)}
        turned = attrs.evolve(heads, kv_count=1, width=rotary_width) if rotary_width else heads
        built["positions"] = placing = _built(positions, blueprint, turned)
        self.mods = nn.ModuleDict({k: v for k, v in built.items() if isinstance(v, nn.Module)})
        self.having = {hook: [m for m in built.values() if hasattr(m, hook)] for hook in HOOKS}
        # Rotary positions can also turn a key that comes out of the cache, so they are kept apart.
        self.rotates = type(placing) is Rotation and not rotary_width
        apart = self.rotates or (rotary_width and hasattr(placing, "qkv_mod"))
        self.having["turn"] = [self.having["qkv_mod"].pop()] if apart else []
        if rotary_width and hasattr(placing, "output_mod"):
            raise lmloom.LmloomError(_NO_VALUES)
        self.share, self.caches = share, f"{window} of {placing.name if self.rotates else 'plain'}"
        if len(self.having["softmax"]) > 1:
            raise lmloom.LmloomError("attention.mods: only one mod can replace the softmax")
        self.needs_scores = bool(self.having["score_mod"] or self.having["softmax"])
        self.needs_tiles = self.needs_scores or bool(
            self.having["score_bias"] or self.having["mask_mod"]
        )

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        x: Tensor,
        layout: lmloom.Layout,
        cache: Cache | None,
        *,
        expand: Expand | None = None,
        absorb: Absorb | None = None,
    ) -> tuple[Tensor, Cache | None]:
        """`q`, `k`, `v` and the result are [batch, time, heads, head width]. They come from `x`.

        With `expand`, `k` is what the cache holds, [batch, time, any width], and `v` is None.
        `expand(k)` gives the keys and values. After a cache, the two functions of `absorb` can
        stand in for it: the first makes queries for `k` itself, and the second makes each head's
        output from its weighted sum of `k`.

        With `share`, `k` and `v` may be None, for those of the last layer that gave any.
        """
        if expand is not None and k is not None and v is None and not self.share:
            layout = self._placed(layout, q, cache)
            mixed, cache = self._over_stored(q, k, x, layout, cache, expand, absorb)
        elif expand or absorb or (k is None) != (v is None) or (k is None and not self.share):
            raise lmloom.LmloomError(
                "DotProduct takes `k` and `v`, or `k` alone with `expand`, or neither with `share`"
            )
        elif self.share:
            mixed, cache, layout = self._over_shared(q, k, v, x, layout, cache)
        else:
            assert k is not None
            assert v is not None
            layout = self._placed(layout, q, cache)
            q, k, v, _ = self._modified(q, k, v, x, layout)
            reach, cache = self._extended(cache, (k, v), layout)
            mixed = self._attend(q, reach, layout).transpose(1, 2)
        for mod in self.having["output_mod"]:
            mixed = mod.output_mod(mixed, x, layout)
        return mixed, None if self.heads.direction == "bidirectional" else cache

    def turn(
        self, q: Tensor, k: Tensor, x: Tensor, layout: lmloom.Layout, cache: Cache | None
    ) -> tuple[Tensor, Tensor]:
        """Apply the positions to `rotary_width` features of each query, and of one head of keys."""
        dtype, layout = q.dtype, self._placed(layout, q, cache)
        for positions in self.having["turn"]:
            given = k.view_as(k)
            q, k, v = positions.qkv_mod(q, k, given, x, layout)
            if v is not given:
                raise lmloom.LmloomError(_NO_VALUES)
        return (q, k) if q.dtype == k.dtype == dtype else (q.to(dtype), k.to(dtype))

    @contextlib.contextmanager
    def observed(self, observer: Callable[[Tensor], None]) -> Iterator[None]:
        """In the block, `observer` gets each pass's weights: [batch, heads, queries, keys]."""
        self._observer = observer
        try:
            yield
        finally:
            del self._observer

    # What is cached

    def _over_stored(
        self,
        q: Tensor,
        stored: Tensor,
        x: Tensor,
        layout: lmloom.Layout,
        cache: Cache | None,
        expand: Expand,
        absorb: Absorb | None,
    ) -> tuple[Tensor, Cache]:
        if not cache or self.having["qkv_mod"]:
            q, k, v, changed = self._modified(q, *expand(stored), x, layout)
            if changed:  # `expand` could not give these again.
                reach, cache = self._extended(cache, (k, v), layout)
                return self._attend(q, reach, layout).transpose(1, 2), cache
            if not cache:
                _, cache = self._extended(None, (stored[:, None],), layout)
                return self._attend(q, Reach((k, v)), layout).transpose(1, 2), cache
        else:
            q = self._rotated(q, layout).transpose(1, 2)

        reach, cache = self._extended(cache, (stored[:, None],), layout)
        (held,) = reach.tensors
        if absorb and not self.rotates:
            q = absorb[0](q.transpose(1, 2)).to(held.dtype).transpose(1, 2)
            sums = self._attend(q, Reach((held, held), reach.tile), layout)
            return absorb[1](sums.transpose(1, 2)), cache
        k, v = expand(held[:, 0])
        if self.rotates:
            assert layout.positions is not None
            k = self._rotated(k, lmloom.Layout(positions=reach.positions(layout.positions)))
        reach = Reach((k.to(v.dtype).transpose(1, 2), v.transpose(1, 2)), reach.tile)
        return self._attend(q.to(v.dtype), reach, layout).transpose(1, 2), cache

    def _over_shared(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        x: Tensor,
        layout: lmloom.Layout,
        cache: Cache | None,
    ) -> tuple[Tensor, Cache, lmloom.Layout]:
        memo, name, earlier = layout.memo, f"keys and values of {self.share}", None
        if k is None or v is None:
            if (earlier := memo.get(name)) is None:
                raise lmloom.LmloomError(f'no earlier layer shares keys as "{self.share}"')
            k, v = earlier.k, earlier.v
        layout = self._placed(layout, q, cache, earlier.positions if earlier else None)
        q, keys, values, changed = self._modified(q, k, v, x, layout)
        caches = None if changed else self.caches
        after: Cache = ()
        if earlier and caches and caches == earlier.caches:
            reach = earlier.reach or Reach((keys, values))
        else:
            reach, after = self._extended(cache, (keys, values), layout)
        if not earlier:
            memo[name] = Shared(k, v, layout.positions, caches, reach if cache else None)
        return self._attend(q, reach, layout).transpose(1, 2), after, layout

    def _extended(
        self, cache: Cache | None, new: tuple[Tensor, ...], layout: lmloom.Layout
    ) -> tuple[Reach, Cache]:
        if self.heads.direction == "bidirectional":
            return Reach(new), ()
        return extended(cache, new, layout, self.window)

    # The new tokens

    def _placed(
        self, layout: lmloom.Layout, q: Tensor, cache: Cache | None, known: Tensor | None = None
    ) -> lmloom.Layout:
        """A layout with a position for each query: its own, those `known`, or the next ones."""
        if layout.positions is not None and layout.positions.shape[1] == q.shape[1]:
            return layout
        if known is None:
            places = torch.arange(q.shape[1], device=q.device)[None]
            known = tokens_seen(cache, self.window) + places
        return attrs.evolve(layout, positions=known)

    def _modified(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: lmloom.Layout
    ) -> tuple[Tensor, Tensor, Tensor, bool]:
        """The three after the mods, heads first, and whether more than RoPE changed `k` or `v`."""
        keys, values, dtype = k, v, v.dtype
        for mod in self.having["qkv_mod"]:
            q, k, v = mod.qkv_mod(q, k, v, x, layout)
        changed = k is not keys or v is not values
        if self.rotates:
            q, k, v = self.having["turn"][0].qkv_mod(q, k, v, x, layout)
        if not q.dtype == k.dtype == v.dtype == dtype:  # Under autocast, some come back wider.
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), changed

    def _rotated(self, vectors: Tensor, layout: lmloom.Layout) -> Tensor:
        turned: Tensor = self.having["turn"][0].turn(vectors, layout) if self.rotates else vectors
        return turned

    # Scores and sums

    def _attend(self, q: Tensor, reach: Reach, layout: lmloom.Layout) -> Tensor:
        """From here on, tensors are [batch, heads, time, head width]."""
        if self._observer is None:
            return self._summed(q, reach, layout)
        k, v = reach.tensors  # A weighted sum of one-hot values is the weights themselves.
        one_hot = torch.eye(v.shape[2], dtype=v.dtype, device=v.device).expand(*v.shape[:3], -1)
        both = self._summed(q, Reach((k, torch.cat([v, one_hot], -1)), reach.tile), layout)
        self._observer(both[..., v.shape[3] :])
        return both[..., : v.shape[3]].contiguous()

    def _summed(self, q: Tensor, reach: Reach, layout: lmloom.Layout) -> Tensor:
        k, v = reach.tensors
        if reach.tile is not None:
            return self._attend_in(reach.tile, q, k, v)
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
        weights = tile.in_order(own[0].softmax, scores) if own else scores.softmax(-1)
        return _by_group(weights.where(visible, 0).to(v.dtype), v)

    def _fused(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        if q.is_cpu and q.dtype == torch.bfloat16 and torch.is_grad_enabled():
            # There the gradient takes ten times as long in bfloat16.
            with torch.autocast("cpu", enabled=False):
                mask = mask.float() if mask is not None and mask.is_floating_point() else mask
                return self._fused(q.float(), k.float(), v.float(), mask, causal).to(q.dtype)
        if q.shape[2] == 1 and k.shape[1] < q.shape[1]:  # A group then reads its keys only once.
            as_queries = q.reshape(*k.shape[:2], -1, q.shape[3])
            if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:
                mask = mask.reshape(*mask.shape[:-3], k.shape[1], -1, mask.shape[-1])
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
