"""Ids to vectors, contexts to vectors, and the blueprint from which a part builds its module."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import attrs
import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError, counted
from lmloom._interfaces.batch import Layout, State
from lmloom._interfaces.optimizer import Optimizer
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._interfaces.spec import Spec


T = TypeVar("T")


class Site(nn.ModuleList):
    """The regularizers' modules at one place, in the order of the spec."""

    def forward(self, activations: Tensor, layout: Layout) -> Tensor:
        for module in self:
            activations = module(activations, layout)
        return activations


class Clock(nn.Module):
    """Tells the module that holds it how far the run has come.

    `done` is the share of the steps that have been taken, as a scalar tensor from 0 to 1. It is
    saved with the weights. It never goes back, be it in a longer run or in fine-tuning.
    """

    done: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("done", torch.zeros(()))


@attrs.frozen(kw_only=True)
class Blueprint:
    """The sizes around a module: `width` is that of the vectors which it will receive.

    `site(name, width)` offers a place to the spec's regularizers. It returns a module to keep
    and to call as `site(activations, layout)`, on activations of [batch, time, width].

    Inside a stack, `layer` counts from 0. With `tied`, the embedding is the output matrix too.
    """

    width: int
    context: int
    vocab_size: int
    site: Callable[[str, int], nn.Module] = lambda name, width: Site()
    layer: int = 0
    tied: bool = False
    _built: dict[str, Any] = attrs.field(factory=dict, eq=False, repr=False, alias="_built")

    def shared(self, name: str, build: Callable[[], T]) -> T:
        """What `build` gave when this model first asked for `name`. So layers share a module."""
        if name not in self._built:
            self._built[name] = build()
        first: T = self._built[name]
        return first


class Embedding(Part):
    """Gives each token its input vector. Implement `build`."""

    kind = "embedding"

    look_back: int = 0
    """Above 0, the module gets each id after so many before it: [batch, time, look_back + 1].

    Those from before the text are BOS. The core remembers them from one pass to the next. If
    they are more than `model.context`, a window in the middle of a text gets those before it too.
    """

    optimizer: Optimizer | None = None
    """What updates its `sparse` weights, which the spec's own optimizer then never sees.

    It follows the spec's schedule. If there is none, its rate falls to zero in a straight line.
    """

    def own_width(self, vocab_size: int) -> int | None:
        """The width that its vectors have by nature, or None if they take the encoder's."""
        return None

    def input_scale(self, width: int) -> float:
        """What multiplies its vectors on their way to the encoder. A tied matrix is not scaled."""
        return 1.0

    @abc.abstractmethod
    def build(self, blueprint: Blueprint) -> nn.Module:
        """A module whose `forward(ids)` turns [batch, time] into [batch, time, blueprint.width].

        For `model.tie` it needs a `weight` of [vocabulary, width], which may be a property.
        """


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
        """The size of the vectors that come out, which is `width` by default."""
        return self.width

    @abc.abstractmethod
    def build(self, blueprint: Blueprint) -> nn.Module:
        """A module whose `forward(inputs, layout, state)` returns the outputs and the next state.

        Inputs and outputs are [batch, time, width]. Unless it is recurrent or extrapolates, the
        inputs and those behind the state are at most `blueprint.context` long. A module with no
        state returns None for it, and the core encodes the whole window again for each new token.
        """

    def position_in(self, state: State) -> Tensor | None:
        """The tensor of a state at its capacity that has each row's position, if that is enough.

        It is enough if lowering it takes the last tokens back. With None, the core takes back a
        draft by going on from a copy of the earlier state.
        """
        return None

    def states_in(self, state: State, lengths: Sequence[int]) -> Sequence[State] | None:
        """The state of each document in that of one packed row, if they can be told apart.

        The core then reads prompts of different `lengths` in one pass.
        """
        return None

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
