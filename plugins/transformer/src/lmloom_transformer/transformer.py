"""The transformer.

Each layer adds attention and then a feed-forward to the residual stream. Both are parts, so
another plugin's can take their place. The matrices that write to the stream start at zero, so
each layer starts as the identity.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_transformer.attention import Attention, MultiHead
from lmloom_transformer.feed_forward import MLP, FeedForward
from lmloom_transformer.positions import Absolute


def _fitting_heads(options: "Transformer") -> int:
    """The most heads that divide the width and leave each at least 32 of it."""
    return max(n for n in range(1, max(options.width // 32, 1) + 1) if options.width % n == 0)


@attrs.frozen
class Transformer(lmloom.Encoder):
    """A transformer that looks back, both ways, or both ways within a prompt.

    Regularizers find the site "hidden" on all that a layer adds to the residual stream.
    """

    width: int = lmloom.option(128, "Size of the residual stream.", at_least=1)
    layers: int = lmloom.option(2, "Layers of attention and feed-forward.", at_least=1)
    heads: int = lmloom.option(
        _fitting_heads, "Attention heads; by default to suit the width.", at_least=1
    )
    direction: Literal["causal", "prefix", "bidirectional"] = lmloom.option(
        "causal", "Where a position sees later ones too: nowhere, within a prompt, or everywhere."
    )
    positions: Literal["rotary", "learned", "sinusoidal"] = lmloom.option(
        "rotary", "Rotary turns queries and keys; the others add a vector to each input."
    )
    segments: int = lmloom.option(0, "2 learns a vector for each text of a pair.", at_least=0)
    norm: Literal["layer", "rms"] = lmloom.option("layer", "An RMS norm subtracts no mean.")
    norm_position: Literal["pre", "post"] = lmloom.option(
        "pre", "Before each block and after the last, or on the inputs and after each block."
    )
    norm_bias: bool = lmloom.option(False, "A layer norm adds a bias.")
    norm_eps: float = lmloom.option(1e-5, "Added to the variance in each norm.", above=0)
    attention: Attention = lmloom.option(MultiHead(), "How positions exchange information.")
    feed_forward: FeedForward = lmloom.option(MLP(), "What happens at each position alone.")

    def __attrs_post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be shared by {self.heads} heads")
        if self.norm == "rms" and self.norm_bias:
            raise ValueError("an RMS norm has no bias")

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Stack(self, blueprint)

    def lower_weights(self, module: nn.Module, layers: int) -> Iterable[nn.Parameter]:
        above = ("layers.", "norm.") if self.norm_position == "pre" else "layers."
        yield from (p for name, p in module.named_parameters() if not name.startswith(above))
        yield from super().lower_weights(module, layers)

    def bound(self, module: nn.Module) -> float:
        post = self.norm_position == "post"
        last = f"layers.{self.layers - 1}.feed_forward_norm" if post else "norm"
        gain, *bias = module.get_submodule(last).parameters()
        return math.sqrt(self.width) * gain.abs().max().item() + sum(b.norm().item() for b in bias)


def _norm(options: Transformer) -> nn.Module:
    if options.norm == "rms":
        return nn.RMSNorm(options.width, options.norm_eps)
    return nn.LayerNorm(options.width, options.norm_eps, bias=options.norm_bias)


class Stack(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.positions = self.segments = None
        if options.positions != "rotary":
            self.positions = Absolute(blueprint, learned=options.positions == "learned")
        if options.segments:
            self.segments = nn.Embedding(options.segments, options.width)
            nn.init.zeros_(self.segments.weight)
        self.layers = nn.ModuleList(Layer(options, blueprint) for _ in range(options.layers))
        self.norm, self.post = _norm(options), options.norm_position == "post"

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: lmloom.State
    ) -> tuple[Tensor, lmloom.State]:
        length, caches = state or (None, [None] * len(self.layers))  # x: [batch, time, width]
        if self.positions:
            x, length = self.positions(x, length)
        if self.segments:
            x = x + self._segment(x, layout.prefix, self.segments.weight)
        if self.post:
            x = self.norm(x)
        after = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, layout, cache)
            after.append(cache)
        stateless = any(cache is None for cache in after)
        return x if self.post else self.norm(x), None if stateless else (length, after)

    def _segment(self, x: Tensor, prefix: Tensor | None, vectors: Tensor) -> Tensor:
        if prefix is None or len(vectors) == 1:
            return vectors[0]
        first = torch.arange(x.shape[1], device=x.device) < prefix[:, None]
        return torch.where(first[..., None], vectors[0], vectors[1])


class Layer(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.post = options.norm_position == "post"
        self.attention_norm = _norm(options)
        self.attention = options.attention.build(blueprint, options)
        self.attention_site = blueprint.site("hidden", options.width)
        self.feed_forward_norm = _norm(options)
        self.feed_forward = options.feed_forward.build(blueprint)
        self.feed_forward_site = blueprint.site("hidden", options.width)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: lmloom.State
    ) -> tuple[Tensor, lmloom.State]:
        attended, cache = self.attention(self._read(x, self.attention_norm), layout, cache)
        x = self._write(x + self.attention_site(attended, layout), self.attention_norm)
        fed = self.feed_forward(self._read(x, self.feed_forward_norm), layout)
        return self._write(x + self.feed_forward_site(fed, layout), self.feed_forward_norm), cache

    def _read(self, stream: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
        return stream if self.post else norm(stream)

    def _write(self, stream: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
        return norm(stream) if self.post else stream
