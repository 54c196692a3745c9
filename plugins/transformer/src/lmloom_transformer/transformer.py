"""The transformer.

Each layer adds attention and then a feed-forward to the residual stream, with a layer norm before
each and one after the last. Both are parts, so another plugin's can take their place. There are
no biases, and the matrices that write to the stream start at zero, so each layer starts as the
identity.
"""

import math
from typing import Literal

import attrs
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
    """A pre-norm transformer, causal or bidirectional.

    Regularizers find the site "hidden" on all that a layer adds to the residual stream.
    """

    width: int = lmloom.option(128, "Size of the residual stream.", at_least=1)
    layers: int = lmloom.option(2, "Layers of attention and feed-forward.", at_least=1)
    heads: int = lmloom.option(_fitting_heads, "Attention heads; fits the width.", at_least=1)
    direction: Literal["causal", "bidirectional"] = lmloom.option(
        "causal", "Whether a position sees later ones too, as masked models need."
    )
    positions: Literal["rotary", "learned", "sinusoidal"] = lmloom.option(
        "rotary", "Rotary turns queries and keys; the others add a vector to each input."
    )
    attention: Attention = lmloom.option(MultiHead(), "How positions exchange information.")
    feed_forward: FeedForward = lmloom.option(MLP(), "What happens at each position alone.")

    def __attrs_post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be shared by {self.heads} heads")

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Stack(self, blueprint)

    def bound(self, module: nn.Module) -> float:
        return math.sqrt(self.width) * module.get_parameter("norm.weight").abs().max().item()


class Stack(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.positions = None
        if options.positions != "rotary":
            self.positions = Absolute(blueprint, learned=options.positions == "learned")
        self.layers = nn.ModuleList(Layer(options, blueprint) for _ in range(options.layers))
        self.norm = nn.LayerNorm(options.width, bias=False)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: lmloom.State
    ) -> tuple[Tensor, lmloom.State]:
        length, caches = state or (None, [None] * len(self.layers))  # x: [batch, time, width]
        if self.positions:
            x, length = self.positions(x, length)
        after = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, layout, cache)
            after.append(cache)
        return self.norm(x), None if any(cache is None for cache in after) else (length, after)


class Layer(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(options.width, bias=False)
        self.attention = options.attention.build(blueprint, options)
        self.attention_site = blueprint.site("hidden", options.width)
        self.feed_forward_norm = nn.LayerNorm(options.width, bias=False)
        self.feed_forward = options.feed_forward.build(blueprint)
        self.feed_forward_site = blueprint.site("hidden", options.width)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: lmloom.State
    ) -> tuple[Tensor, lmloom.State]:
        attended, cache = self.attention(self.attention_norm(x), layout, cache)
        x = x + self.attention_site(attended, layout)
        x = x + self.feed_forward_site(self.feed_forward(self.feed_forward_norm(x), layout), layout)
        return x, cache
