"""Rotary positions (Su et al., 2021), and the ways to stretch them over a longer context."""

import math
from collections.abc import Iterable
from typing import Self

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_transformer.mods import Heads
from lmloom_transformer.positions import Angles, Positions, frequencies

BASE = 10_000.0

_ORIGINAL = "The context that the model was first trained with."
_ATTENTION = "Multiplies the turned queries and keys. By default it follows from `factor`."


@attrs.frozen
class Rotary(Positions):
    """Turns each pair of a head's features (i, i + half) by an angle that grows with position."""

    carried = ("base", "fraction")  # Trained weights depend on them, however they are stretched.

    base: float = lmloom.option(BASE, "Sets the slowest rotation.", above=1)
    fraction: float = lmloom.option(1.0, "The share of each head that turns.", above=0, at_most=1)
    factor: float = lmloom.option(1.0, "Stretches the positions over so many times more.", above=0)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) and other == "rotary":  # False would leave a model unrotated.
            raise lmloom.LmloomError(
                "transformer.positions is a part, and not its name. Write "
                'isinstance(transformer.positions, lmloom.get("positions", "rotary")).'
            )
        return type(other) is type(self) and attrs.astuple(other) == attrs.astuple(self)

    def __hash__(self) -> int:
        return hash(attrs.astuple(self))

    def build(self, blueprint: lmloom.Blueprint, heads: Heads) -> nn.Module:
        width = int(heads.width * self.fraction) // 2 * 2
        stretched = self.stretch(frequencies(width, self.base), blueprint.context)
        return Rotation(stretched, self.amplitude())

    def stretch(self, frequencies: Tensor, context: int) -> Tensor:
        return frequencies / self.factor

    def amplitude(self) -> float:
        return 1.0


@attrs.frozen
class Llama3(Rotary):
    """Stretches the slow rotations and leaves the fast ones, as Llama 3.1 does."""

    original_context: int = lmloom.option(8192, _ORIGINAL, at_least=1)
    slow: float = lmloom.option(1.0, "Stretch what made fewer turns in that context.", above=0)
    fast: float = lmloom.option(4.0, "Leave what made more turns in it.", above=0)

    def __attrs_post_init__(self) -> None:
        if self.fast <= self.slow:
            raise ValueError("fast must be above slow")

    def stretch(self, frequencies: Tensor, context: int) -> Tensor:
        turns = frequencies * self.original_context / math.tau
        kept = ((turns - self.slow) / (self.fast - self.slow)).clamp(0, 1)
        return (frequencies / self.factor).lerp(frequencies, kept)


@attrs.frozen
class YaRN(Rotary):
    """Stretches the slow rotations and sharpens the scores (Peng et al., 2023)."""

    original_context: int = lmloom.option(4096, _ORIGINAL, at_least=1)
    slow: float = lmloom.option(1.0, "Stretch what made fewer turns in that context.", above=0)
    fast: float = lmloom.option(32.0, "Leave what made more turns in it.", above=0)
    attention_factor: float | None = lmloom.option(None, _ATTENTION, above=0)

    def stretch(self, frequencies: Tensor, context: int) -> Tensor:
        pairs = len(frequencies)

        def pair_making(turns: float) -> float:
            return pairs * math.log(self.original_context / (turns * math.tau), self.base)

        first = max(math.floor(pair_making(self.fast)), 0)
        last = min(math.ceil(pair_making(self.slow)), 2 * pairs - 1)
        stretched = ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
        return frequencies.lerp(frequencies / self.factor, stretched)

    def amplitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))


@attrs.frozen
class LongRoPE(Rotary):
    """Stretches each rotation by a factor of its own, as Phi-3 does (Ding et al., 2024).

    The model's context chooses between the two lists, so a token turns alike in any text.
    """

    extrapolates = False

    original_context: int = lmloom.option(4096, _ORIGINAL, at_least=2)
    short: tuple[float, ...] = lmloom.option(
        attrs.NOTHING, "For each pair, if `model.context` is no longer than that.", above=0
    )
    long: tuple[float, ...] = lmloom.option(attrs.NOTHING, "And if it is longer.", above=0)
    attention_factor: float | None = lmloom.option(None, _ATTENTION, above=0)

    def stretch(self, frequencies: Tensor, context: int) -> Tensor:
        factors = self.long if context > self.original_context else self.short
        if len(factors) not in (1, len(frequencies)):
            raise lmloom.LmloomError(
                f"longrope has {len(factors)} factors, and a head has {len(frequencies)} pairs"
            )
        return frequencies / torch.tensor(factors)

    def amplitude(self) -> float:
        growth = math.log(max(self.factor, 1), self.original_context)
        return self.attention_factor or math.sqrt(1 + growth)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(original_context=8, factor=4.0, short=(1.0,), long=(4.0,))]


class Rotation(nn.Module):
    def __init__(self, frequencies: Tensor, amplitude: float) -> None:
        super().__init__()
        self.angles, self.amplitude = Angles(torch.cat([-frequencies, frequencies])), amplitude
        self.name = f"rotation by {frequencies.tolist()} times {amplitude}"

    def qkv_mod(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: lmloom.Layout
    ) -> tuple[Tensor, Tensor, Tensor]:
        cos, sin = self._waves(layout)
        return _turned(q, cos, sin), _turned(k, cos, sin), v

    def _waves(self, layout: lmloom.Layout) -> tuple[Tensor, Tensor]:
        """Layers that turn alike share them. A compiled layer has to do the same on every call."""
        memo = {} if torch.compiler.is_compiling() else layout.memo
        if self.name not in memo:
            angles = self.angles(layout.positions)[:, :, None]
            memo[self.name] = self.amplitude * angles.cos(), self.amplitude * angles.sin()
        cos, sin = memo[self.name]
        return cos, sin


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if (width := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_turned(x[..., :width], cos, sin), x[..., width:]], -1)
    return torch.addcmul(x * cos, x.roll(width // 2, -1), sin)
