"""The transformer's options, most of which are parts, and its modules.

    x = positions(inputs)
    x = x + attention(norm(x))        in each layer
    x = x + feed_forward(norm(x))
    outputs = norm(x)

Each name there is a part, and so are the sums. The matrices that write to the stream start at zero,
so each layer starts as the identity.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_transformer.attention import HONOURED, Attention, MultiHead
from lmloom_transformer.cache import Slots
from lmloom_transformer.layers import (
    MLP,
    FeedForward,
    LayerNorm,
    Norm,
    Residual,
    RMSNorm,
    Sequential,
)
from lmloom_transformer.masks import in_first_text
from lmloom_transformer.mods import HOOKS
from lmloom_transformer.positions import BASE, NoPositions, Positions, Rotary

T = TypeVar("T")

_BY_LAYER = ("positions", "attention", "feed_forward")

Block = Literal["attention", "feed_forward"]


def _fitting_heads(options: "Transformer") -> int:
    """The most heads that divide the width and leave each at least 32 of it."""
    return max(n for n in range(1, max(options.width // 32, 1) + 1) if options.width % n == 0)


def _fitting_layers(options: "Transformer") -> int:
    """The fewest that hold each list a whole number of times, and at least 2."""
    values = (getattr(options, name, None) for name in _BY_LAYER)  # A subclass may set one later.
    return max(math.lcm(*(len(value) for value in values if isinstance(value, list | tuple))), 2)


@attrs.frozen
class Transformer(lmloom.Encoder):
    """A transformer that looks back, both ways, or both ways within a prompt.

    `positions`, `attention` and `feed_forward` also take a list, which repeats over the layers.
    Regularizers find the site "hidden" on all that a layer adds to the residual stream.
    """

    width: int = lmloom.option(128, "Size of the residual stream.", at_least=1)
    heads: int = lmloom.option(
        _fitting_heads, "Attention heads; by default to suit the width.", at_least=1
    )
    direction: Literal["causal", "prefix", "bidirectional"] = lmloom.option(
        "causal", "Where a position sees later ones too: nowhere, within a prompt, or everywhere."
    )
    positions: Positions | tuple[Positions, ...] = lmloom.option(
        Rotary(), "How it tells one position from another."
    )
    segments: int = lmloom.option(0, "2 learns a vector for each text of a pair.", at_least=0)
    norm: Norm = lmloom.option(LayerNorm(), "What keeps the size of the stream in check.")
    norm_position: Literal["pre", "post", "sandwich", "output"] = lmloom.option(
        "pre",
        "A norm of what each block reads, of the sum after it, of what it reads and what it adds, "
        'or of what it adds. One more ends the stack, or with "post" begins it.',
    )
    input_norm: bool | Literal["instead"] = lmloom.option(
        False, 'A norm of the inputs, besides that of the first attention or "instead" of it.'
    )
    norm_bias: bool = lmloom.option(False, "A layer norm adds a bias.")
    norm_eps: float = lmloom.option(1e-5, "Added to the variance in each norm.", above=0)
    attention: Attention | tuple[Attention, ...] = lmloom.option(
        MultiHead(), "How positions exchange information."
    )
    feed_forward: FeedForward | tuple[FeedForward, ...] = lmloom.option(
        MLP(), "What happens at each position alone."
    )
    layers: int = lmloom.option(
        _fitting_layers,
        "Layers of attention and feed-forward; by default 2, or one round of the lists.",
        at_least=1,
    )
    residual: Residual = lmloom.option(Sequential(), "How the layers read and write the stream.")
    input_multiplier: float = lmloom.option(1.0, "Multiplies the embedded tokens.", above=0)
    residual_multiplier: float = lmloom.option(1.0, "Multiplies what each block adds.", above=0)
    output_multiplier: float = lmloom.option(
        1.0, "Multiplies the outputs, and so the logits before their bias.", above=0
    )

    def __attrs_post_init__(self) -> None:
        for name in (*_BY_LAYER, "norm"):
            object.__setattr__(self, name, _as_parts(name, getattr(self, name)))
        for name in _BY_LAYER:
            count = len(_listed(getattr(self, name)))
            if not 1 <= count <= self.layers:
                raise ValueError(f"{name} lists {count} parts, and there are {self.layers} layers")
        if self.width % self.heads and any(map(_splits_width, self._attentions)):
            raise ValueError(f"a width of {self.width} cannot be shared by {self.heads} heads")
        if self.norm_bias and isinstance(self.norm, RMSNorm):
            raise ValueError("an RMS norm has no bias")
        if self.input_norm and self.norm_position == "post":
            raise ValueError('with norm_position = "post" the inputs have a norm already')
        for layer in range(math.lcm(len(self._attentions), len(_listed(self.positions)))):
            attention, positions = self.attention_at(layer), self.positions_at(layer)
            if _needs_dot_product(positions) and not _honours(attention, "positions"):
                raise ValueError(
                    f"the attention {type(attention).__name__} would ignore the positions "
                    f'{type(positions).__name__}, as its `honours` lacks "positions"'
                )

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        period = math.lcm(len(self._attentions), len(_listed(self.positions)))
        used = [
            self.positions_at(layer)
            for layer in range(min(period, self.layers))
            if getattr(self.attention_at(layer), "uses_positions", True)
        ]
        for positions in _listed(self.positions):
            if _needs_dot_product(positions) and positions not in used:
                yield (
                    f"the positions {type(positions).__name__} would do nothing, as they fall "
                    "only on layers whose attention uses none"
                )

    # The parts of each layer

    def at(self, layer: int) -> Self:
        """The options as one layer sees them, with no lists."""
        parts = {name: _at(getattr(self, name), layer) for name in _BY_LAYER}
        if not getattr(parts["attention"], "uses_positions", True):
            parts["positions"] = NoPositions()
        return attrs.evolve(self, **parts)

    def positions_at(self, layer: int) -> Positions:
        return _at(self.positions, layer)

    def attention_at(self, layer: int) -> Attention:
        return _at(self.attention, layer)

    def feed_forward_at(self, layer: int) -> FeedForward:
        return _at(self.feed_forward, layer)

    @property
    def _attentions(self) -> tuple[Attention, ...]:
        return _listed(self.attention)

    # Modules

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Stack(self, blueprint)

    def build_norm(self, blueprint: lmloom.Blueprint) -> nn.Module:
        """One of its norms, for vectors of `blueprint.width`."""
        return self.norm.build(blueprint, self)

    def build_positions(self, blueprint: lmloom.Blueprint) -> nn.Module | None:
        """What marks the inputs with their positions, if anything does."""
        parts = _listed(self.positions)
        built = (part.build_input(blueprint) for part in parts if hasattr(part, "build_input"))
        modules: list[nn.Module] = [module for module in built if module is not None]
        if len(modules) > 1:
            raise lmloom.LmloomError("encoder.positions: only one of them can act on the inputs")
        return modules[0] if modules else None

    # What the core may rely on

    @property
    def honours(self) -> Collection[str]:  # type: ignore[override]
        """What every layer's attention does. A subclass with another module has to say so."""
        own = HONOURED if type(self).build is Transformer.build else ()
        return [name for name in own if all(_honours(part, name) for part in self._attentions)]

    @property
    def extrapolates(self) -> bool:  # type: ignore[override]
        mods = (mod for part in self._attentions for mod in getattr(part, "mods", ()))
        parts = (*_listed(self.positions), *self._attentions, *mods)
        return "positions" in self.honours and all(getattr(p, "extrapolates", True) for p in parts)

    def position_in(self, state: lmloom.State) -> Tensor | None:
        return state[0] if self._has_only_slots(state) else None

    def states_in(
        self, state: lmloom.State, lengths: Sequence[int]
    ) -> Sequence[lmloom.State] | None:
        if not self._has_only_slots(state):
            return None
        position, caches = state
        pieces = [[tensor.split([*lengths], 2) for tensor in cache] for cache in caches]
        return [
            (torch.full_like(position, length), [tuple(t[n] for t in cache) for cache in pieces])
            for n, length in enumerate(lengths)
        ]

    def _has_only_slots(self, state: lmloom.State) -> bool:
        """A layer that uses another's keys and values has an empty cache."""
        if type(self).build is not Transformer.build or state is None:
            return False
        return all(type(own) is Slots or (type(own) is tuple and not own) for own in state[1])

    def lower_weights(self, module: nn.Module, layers: int) -> Iterable[nn.Parameter]:
        above: tuple[str, ...] = ("layers.", "residual.")
        if self.norm_position != "post":  # Then the norm ends the stack.
            above += ("norm.",)
        yield from (p for name, p in module.named_parameters() if not name.startswith(above))
        yield from super().lower_weights(module, layers)

    def bound(self, module: nn.Module) -> float:
        norm, post = self.norm, self.norm_position == "post"
        if not hasattr(norm, "bound") or (post and self.residual != Sequential()):
            return math.inf
        last = f"layers.{self.layers - 1}.feed_forward_norm" if post else "norm"
        return self.output_multiplier * float(norm.bound(module.get_submodule(last)))


def _as_parts(kind: str, value: Any) -> Any:
    """Python may give a part by its name, and several as a list, just as a spec may."""
    if isinstance(value, list | tuple):
        return tuple(_as_parts(kind, entry) for entry in value)
    return lmloom.get(kind, value)() if isinstance(value, str) else value


def _listed(value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def _at(value: T | tuple[T, ...], layer: int) -> T:
    return value[layer % len(value)] if isinstance(value, tuple) else value


def _honours(attention: Attention, name: str) -> bool:
    return name in getattr(attention, "honours", ())


def _splits_width(attention: Attention) -> bool:
    """Whether each of the transformer's heads gets an equal share of its width."""
    return getattr(attention, "splits_width", True) and not getattr(attention, "head_width", None)


def _needs_dot_product(positions: Any) -> bool:
    """Whether they act inside attention. Any attention has to see to plain rotary ones itself."""
    if positions in (Rotary(), Rotary(base=BASE)):
        return False
    builds = getattr(type(positions), "build", Positions.build) is not Positions.build
    return builds or any(hasattr(positions, hook) for hook in HOOKS)


class Stack(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.positions = options.build_positions(blueprint)
        self.segments = Segments(options.segments, options.width) if options.segments else None
        self.input_norm = options.build_norm(blueprint) if options.input_norm else None
        self.layers = nn.ModuleList(
            TransformerLayer(options.at(i), attrs.evolve(blueprint, layer=i))
            for i in range(options.layers)
        )
        self.residual = options.residual.build(blueprint, options)
        self.norm, self.post = options.build_norm(blueprint), options.norm_position == "post"
        self.input_multiplier, self.output_multiplier = (
            options.input_multiplier,
            options.output_multiplier,
        )

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: lmloom.State
    ) -> tuple[Tensor, lmloom.State]:
        start, caches = state or (0, None)  # x: [batch, time, width]
        positions = layout.positions
        if positions is None:
            positions = start + torch.arange(x.shape[1], device=x.device)[None]
        layout = attrs.evolve(layout, positions=positions)

        x = _scaled(x, self.input_multiplier)
        if self.positions is not None:
            x = self.positions(x, layout)
        if self.segments is not None:
            x = x + self.segments.of(x, layout)
        if self.input_norm is not None:
            x = self.input_norm(x)
        if self.post:
            x = self.norm(x)
        after: list[lmloom.State] = []
        x = self.residual(
            x, [InPass(layer, layout, caches, after) for layer in self.layers], layout
        )

        stateless = any(cache is None for cache in after)
        state = None if stateless else ((positions[:, -1:] + 1).expand(len(x), 1), after)
        return _scaled(x if self.post else self.norm(x), self.output_multiplier), state


class TransformerLayer(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        place = options.norm_position
        reads, writes = place != "output", place in ("sandwich", "output")
        replaced = options.input_norm == "instead" and blueprint.layer == 0

        def norm(wanted: bool) -> nn.Module | None:
            return options.build_norm(blueprint) if wanted else None

        self.post, self.residual_multiplier = place == "post", options.residual_multiplier
        self.attention_norm = norm(reads and not replaced)
        self.attention = options.attention_at(0).build(blueprint, options)
        self.attention_output_norm = norm(writes)
        self.attention_site = blueprint.site("hidden", options.width)
        self.feed_forward_norm = norm(reads)
        self.feed_forward = options.feed_forward_at(0).build(blueprint)
        self.feed_forward_output_norm = norm(writes)
        self.feed_forward_site = blueprint.site("hidden", options.width)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: lmloom.State, only: Block | None = None
    ) -> tuple[Tensor, lmloom.State]:
        """The stream after both blocks, or what `only` one of them would add to it."""
        if only != "feed_forward":
            norm = self.attention_norm
            added, cache = self.attention(x if self.post else _normed(x, norm), layout, cache)
            added = self.attention_site(_normed(added, self.attention_output_norm), layout)
            x = self._write(x, added, norm, only)
        if only != "attention":
            norm = self.feed_forward_norm
            added = self.feed_forward(x if self.post else _normed(x, norm), layout)
            added = self.feed_forward_site(_normed(added, self.feed_forward_output_norm), layout)
            x = self._write(x, added, norm, only)
        return x, cache

    def _write(
        self, x: Tensor, added: Tensor, norm: nn.Module | None, only: Block | None
    ) -> Tensor:
        added = _scaled(added, self.residual_multiplier)
        if not self.post:
            return added if only else x + added
        stream = _normed(x + added, norm)
        return stream - x if only else stream


def _normed(x: Tensor, norm: nn.Module | None) -> Tensor:
    normed: Tensor = x if norm is None else norm(x)
    return normed


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


@attrs.define
class InPass:
    """A layer as the residual part sees it. Each call of attention has its own cache, in order."""

    module: Callable[..., tuple[Tensor, lmloom.State]]
    layout: lmloom.Layout
    before: list[lmloom.State] | None
    after: list[lmloom.State]

    def __call__(self, x: Tensor, *only: Block) -> Tensor:
        cache = self.before[len(self.after)] if self.before else None
        x, cache = self.module(x, self.layout, cache, *only)
        self.after.append(cache)
        return x

    def attention(self, x: Tensor) -> Tensor:
        return self(x, "attention")

    def feed_forward(self, x: Tensor) -> Tensor:
        x, _ = self.module(x, self.layout, None, "feed_forward")
        return x


class Segments(nn.Embedding):
    """A vector for the first text of a pair, and one for the second."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, width)
        nn.init.zeros_(self.weight)

    def of(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        if layout.prefix is None or len(self.weight) == 1:
            return self.weight[0]
        first = in_first_text(layout, torch.arange(x.shape[1], device=x.device))
        return torch.where(first[..., None], self.weight[0], self.weight[1])
