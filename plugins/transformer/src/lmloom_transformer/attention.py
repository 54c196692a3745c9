"""Attention: the linear maps, and between them softmax(Q K^T / sqrt(d)) V with its KV cache."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_transformer.mods import HOOKS, AttentionMod, Heads
from lmloom_transformer.positions import BASE, Rotary

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer

HONOURED = ("positions", "documents", "capacity")

Cache = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, time, head width]

_SPARE = 64  # positions


class Attention(lmloom.Part):
    """Mixes positions. Any part of this kind will do; it need not import this class."""

    kind = "attention"
    law_variations = ("direction", ("positions", "learned"), ("positions", "sinusoidal"))

    honours: Collection[str] = ()
    """With "positions", it applies any positions part at `layout.positions`, however large.

    With "documents", it keeps `layout.documents` apart. With "capacity", it keeps that promise of
    an `Encoder`. A `DotProduct` does all three.
    """

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        """A module like an encoder's: `forward(inputs, layout, state)` gives outputs and state.

        It honours the transformer's `heads` and `direction`, and `positions` if they are rotary.
        """


@attrs.frozen
class MultiHead(Attention):
    """Scaled dot-product attention in several heads."""

    qk_norm: bool | Literal["head", "whole"] = lmloom.option(
        True,
        'Normalise queries and keys, which allows higher rates. "head" and "whole" use the '
        "transformer's norm, with its gain, on each head or on all together.",
    )
    kv_heads: int | None = lmloom.option(
        None, "Fewer heads of keys and values, each shared by a group of queries.", at_least=1
    )
    bias: bool | Literal["qkv"] = lmloom.option(
        False, 'The four linear maps add a bias, or with "qkv" all but the last.'
    )
    head_width: int | None = lmloom.option(None, "By default width / heads.", at_least=1)
    window: int | None = lmloom.option(
        None, "A token sees only those fewer than so many places away.", at_least=1
    )
    scale: float | None = lmloom.option(
        None, "Multiplies the scores; by default 1 / sqrt(head width).", above=0
    )
    mods: tuple[AttentionMod, ...] = lmloom.option((), "Changes to the scores, the mask and more.")

    @property
    def honours(self) -> Collection[str]:  # type: ignore[override]
        """A subclass that builds another module has to say so itself."""
        return HONOURED if type(self).build is MultiHead.build else ()

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        for name in () if self.honours else ("head_width", "window", "scale", "mods"):
            if getattr(self, name) and getattr(attrs.fields(type(self)), name).inherited:
                yield f"{type(self).__name__} may ignore `{name}`, as it does not declare `honours`"

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return SelfAttention(self, blueprint, transformer)


class SelfAttention(nn.Module):
    def __init__(self, options: MultiHead, blueprint: lmloom.Blueprint, host: Transformer) -> None:
        super().__init__()
        self.dot_product = DotProduct(
            blueprint,
            host,
            kv_heads=options.kv_heads,
            head_width=options.head_width,
            window=options.window,
            scale=options.scale,
            mods=options.mods,
            rotary_base=getattr(options, "rotary_base", BASE),  # A subclass may have its own.
        )
        heads, self.qk_norm = self.dot_product.heads, options.qk_norm
        own, shared = heads.count * heads.width, heads.kv_count * heads.width
        self.query, self.key, self.value = (
            nn.Linear(blueprint.width, size, bool(options.bias)) for size in (own, shared, shared)
        )
        self.output = nn.Linear(own, blueprint.width, options.bias is True)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)
        self.head_width = heads.width
        if isinstance(options.qk_norm, str):
            widths = (own, shared) if options.qk_norm == "whole" else (heads.width, heads.width)
            self.query_norm, self.key_norm = (
                host.build_norm(attrs.evolve(blueprint, width=width)) for width in widths
            )

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: Cache | None
    ) -> tuple[Tensor, Cache | None]:
        q, k, v = self.query(x), self.key(x), self.value(x)
        if self.qk_norm == "whole":
            q, k = self.query_norm(q), self.key_norm(k)
        q, k, v = (flat.unflatten(-1, (-1, self.head_width)) for flat in (q, k, v))
        if self.qk_norm == "head":
            q, k = self.query_norm(q), self.key_norm(k)
        elif self.qk_norm is True:
            q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])
        mixed, cache = self.dot_product(q, k, v, x, layout, cache)
        return self.output(mixed.flatten(2)), cache


class DotProduct(nn.Module):
    """All of attention between its linear maps. The keywords are the options of "multi-head".

    An attention part that hands it queries, keys and values honours "positions", "documents" and
    "capacity". `heads` has their sizes, and `scale` multiplies the scores. `rotary_base` is for
    a part that turns by a base of its own, unless the spec sets `positions.base`.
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
        if isinstance(positions, Rotary) and positions.base is None:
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


def appended(old: Tensor, new: Tensor) -> Tensor:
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


def written(old: Tensor, new: Tensor, places: Tensor, capacity: int) -> Tensor:
    """`old` at that capacity, and changed in place: each row has its `new` at its own `places`."""
    if old.shape[2] != capacity:
        old = F.pad(old, (0, 0, 0, capacity - old.shape[2]))
    return old.scatter_(2, places[:, None, :, None].expand(new.shape), new)


# Which keys each query sees, for some of the queries at a time.
# A mask for all the queries would grow with the square of the length. In tiles it does not, and
# keys that lie beyond a tile's reach are never read.

_QUERIES = 1024  # in one tile


@attrs.define  # torch.compile cannot follow the making of a frozen one.
class Tile:
    """Queries are numbered from the first new token, and keys from the first of the cache."""

    queries: slice
    keys: slice
    visible: Tensor  # It broadcasts to [batch, heads, queries, keys], as the next two do.
    query_positions: Tensor
    key_positions: Tensor


def in_first_text(layout: lmloom.Layout, places: Tensor) -> Tensor:
    """Which of these `places` in a row belong to a prefix, [batch, places]."""
    assert layout.prefix is not None
    if layout.prefix.ndim == 1:
        return places < layout.prefix[:, None]
    assert layout.positions is not None
    return layout.positions < layout.prefix


def tiles(
    layout: lmloom.Layout, positions: Tensor, past: int, direction: str, window: int | None
) -> Iterator[Tile]:
    """For new tokens at `positions`, [batch or 1, time], which follow `past` others."""
    time, prefix = positions.shape[1], layout.prefix if direction == "prefix" else None
    places = torch.arange(-past, time, device=positions.device)
    key_positions = torch.cat([positions[:, :1] + places[:past], positions], 1)
    prompt = None if prefix is None else in_first_text(layout, places)
    behind = past + time if window is None else window - 1
    ahead = behind if direction == "bidirectional" or prefix is not None else 0
    size = min(max(behind, 128), _QUERIES)
    for start in range(0, time, size):
        stop = min(start + size, time)
        queries = slice(start, stop)
        keys = slice(max(past + start - behind, 0), past + min(stop + ahead, time))
        query, key = places[past:][queries, None], places[keys]
        visible = (query - key).abs() <= behind
        if direction != "bidirectional":
            in_prefix = False if prompt is None else prompt[:, None, None, keys]
            visible = visible & ((key <= query) | in_prefix)
        elif layout.real is not None:
            visible = visible & layout.real[:, None, None, keys]
        if (documents := layout.documents) is not None:
            visible = visible & (
                documents[:, None, queries, None] == documents[:, None, None, keys]
            )
        yield Tile(
            queries,
            keys,
            visible,
            positions[:, None, queries, None],
            key_positions[:, None, None, keys],
        )


def over_capacity(layout: lmloom.Layout, capacity: int, window: int | None) -> Tile:
    """For new tokens that each follow their own number of others. Layers share it."""
    assert layout.positions is not None
    if (name := f"tile in a window of {window}") not in layout.memo:
        query = layout.positions[:, None, :, None]
        key = torch.arange(capacity, device=query.device)[None, None, None]
        visible = key <= query if window is None else (key <= query) & (key > query - window)
        layout.memo[name] = Tile(slice(None), slice(None), visible, query, key)
    tile: Tile = layout.memo[name]
    return tile
