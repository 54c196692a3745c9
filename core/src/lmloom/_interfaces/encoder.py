"""Contexts to vectors."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Literal

from torch import nn

from lmloom._errors import LmloomError, counted
from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._config.spec import Spec


class Encoder(Part):
    """Gives each position a vector. Implement `build`, and have an option or a property `width`.

    The other attributes are declarations. Override them as class attributes or as options.
    """

    kind = "encoder"

    width: int
    """The size of the vectors that go in and come out."""

    direction: Literal["causal", "prefix", "bidirectional"] = "causal"
    """Which inputs an output may depend on. Causal means none later than its own.

    With "prefix", it may depend on all of the first `layout.prefix` inputs too.
    """

    recurrent: bool = False
    """Whether the state sums up any length of text, and so goes on from one window to the next."""

    any_input_width: bool = False
    """Inputs may have another width than `width`, as one-hot vectors do: see the blueprint."""

    extrapolates: bool = False
    """Whether it can read more than `blueprint.context` tokens, as `eval --context` may ask."""

    honours: Collection[str] = ()
    """Which of "positions", "documents" and "capacity" it heeds in a `Layout`. It gets no others.

    With "capacity", generation batches rows at different positions, and replays a recorded step.
    The state that it returns then has the same shapes at every step, and it may change the old one
    in place. To stack rows, the core pads each axis with zeros at its end, or cuts what is spare.
    """

    @property
    def output_width(self) -> int:
        return self.width

    @abc.abstractmethod
    def build(self, blueprint: Blueprint) -> nn.Module:
        """A module whose `forward(inputs, layout, state)` returns the outputs and the next state.

        Inputs and outputs are [batch, time, width]. Unless it is recurrent or extrapolates, the
        inputs and those behind the state are at most `blueprint.context` long. A module with no
        state returns None for it, and the core encodes the whole window again for each new token.
        """

    def bound(self, module: nn.Module) -> float:
        """What the norm of an output of `module`, as built and trained, can never exceed."""
        return math.inf

    def lower_weights(self, module: nn.Module, layers: int) -> Iterable[nn.Parameter]:
        """What `model.freeze = layers` freezes. By default, the first of `module.layers`."""
        stack = list(getattr(module, "layers", ()))
        if layers > len(stack):
            raise LmloomError(f"model.freeze: the encoder has {counted(len(stack), 'layer')}")
        return nn.ModuleList(stack[:layers]).parameters()

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if not hasattr(self, "width"):
            yield f"{type(self).__name__} needs an option or a property `width`"
