"""A built model as its parts see it, and the adapters that change one."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch, Layout, Loss, State
from lmloom._interfaces.head import OutputLayer
from lmloom._interfaces.optimizer import Weight
from lmloom._interfaces.part import Part
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._runtime.distributed import SINGLE_PROCESS, World

if TYPE_CHECKING:
    from lmloom._interfaces.spec import Spec


RowLoss = Callable[[Tensor, Tensor], Tensor]


class Network(nn.Module, abc.ABC):
    """A model as its parts see it. `spec` holds the parts, and these attributes their modules."""

    spec: Spec
    embedding: nn.Module
    mask_embedding: nn.Embedding | None
    embedding_site: nn.Module
    encoder: nn.Module
    output_site: nn.Module
    head: OutputLayer
    projection: nn.Module | None
    objective: nn.Module | None
    flops_version = 2
    """The version of the method that counted its FLOPs. Version 1 had matrix products alone."""

    chunk_rows: int | None = None
    """The rows whose logits are made at once. By default, as many as suit the device."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's fitted tokenizer."""
        return self.spec.tokenizer

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.parameters()).device

    @property
    @abc.abstractmethod
    def output_matrix(self) -> Tensor:
        """The output matrix E, [vocabulary, width], which may be the embedding's."""

    @abc.abstractmethod
    def weights(self) -> list[Weight]:
        """Each trainable parameter once, with its role."""

    def active_shares(self) -> dict[Tensor, float]:
        """For each parameter, the share of the tokens that use it, which is 1 as a rule.

        A module declares less for all the parameters inside it with an attribute `active_share`,
        as the list of a mixture's experts does.
        """
        by_module: dict[str, float] = {}
        shares: dict[Tensor, float] = {}
        for name, module in self.named_modules(remove_duplicate=False):
            own = getattr(module, "active_share", 1)
            if not 0 < own <= 1:
                raise LmloomError(f"{name}.active_share must be above 0 and at most 1, not {own}")
            by_module[name] = own * by_module.get(name.rpartition(".")[0], 1)
            for parameter in module.parameters(recurse=False):  # Several modules may hold one.
                shares[parameter] = min(shares.get(parameter, 0) + by_module[name], 1)
        return shares

    def _active(self, parameters: Iterable[Tensor]) -> int:
        """How many entries of these parameters a token uses."""
        shares = self.active_shares()
        return round(sum(shares[parameter] * parameter.numel() for parameter in parameters))

    @abc.abstractmethod
    def bound(self) -> float:
        """The longest vector that can meet the output matrix in evaluation. It may be infinite."""

    @abc.abstractmethod
    def encode(self, batch: Batch, *, pool: bool = True) -> Tensor:
        """What the head reads at each position of a batch: [batch, time, width].

        That is the hidden state, unless the head pools a row into one vector and `pool` is left on.
        """

    @abc.abstractmethod
    def advance(
        self, ids: Tensor, state: State = None, layout: Layout | None = None
    ) -> tuple[Tensor, State]:
        """Encode `ids`, [batch, time], which follow the text that `state` stands for."""

    def position_in(self, state: State) -> Tensor | None:
        """The encoder's `position_in`, for a state from `advance`."""
        spec = self.spec
        return None if spec.model.embedding.look_back else spec.encoder.position_in(state)

    @abc.abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] to [rows, vocabulary], whole. For many rows, use the methods below."""

    def log_probs(self, hidden: Tensor) -> Tensor:
        """The distribution of the next symbol after each hidden state, [..., width], whole."""
        logits = self.logits(hidden.reshape(-1, hidden.shape[-1]))
        return self.spec.projection.log_probs(logits.unflatten(0, hidden.shape[:-1] or (1,)))

    @abc.abstractmethod
    def map_logits(self, hidden: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Join `function(logits, rows)` over chunks of `hidden`, [rows, width]. Differentiable."""

    def token_log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The log-probability of each row's target, [rows]."""
        log_probs = self.spec.projection.log_probs
        return self.map_logits(
            hidden, lambda logits, rows: log_probs(logits).gather(-1, targets[rows, None])[:, 0]
        )

    @abc.abstractmethod
    def measure(
        self, hidden: Tensor, targets: Tensor, *, accuracy: bool = False
    ) -> dict[str, Tensor]:
        """The projection's held-out sums over `hidden`, [rows, width], and the number of "rows".

        With `accuracy`, "right" counts the rows whose target is the likeliest symbol.
        """

    @abc.abstractmethod
    def loss(
        self,
        hidden: Tensor,
        targets: Tensor | Callable[[slice], Tensor],
        row_loss: RowLoss | None = None,
    ) -> Loss:
        """The projection's loss on `hidden`, [rows, width], in chunks; regularised in training.

        `targets` may be a function that gives them for a slice of the rows, as a teacher's
        distributions must be. `row_loss(logits, targets)` replaces the projection's loss.
        """

    @abc.abstractmethod
    def forward(self, batch: Batch) -> Loss:
        """The objective's loss. In training it includes the penalties of modules and on weights.

        An objective that has to `prepare` its batches is refused: use `training_losses`.
        """

    @abc.abstractmethod
    def training_losses(self, batch: Batch, done: float = 0.0) -> Iterator[Tensor]:
        """For a loop of your own: the mean loss of each update that training makes from `batch`.

        Most objectives make one. `done` is the share of the run that is over, from 0 to 1.
        """

    @abc.abstractmethod
    def after_update(self, done: float | None = None, world: World = SINGLE_PROCESS) -> None:
        """For a loop of your own: do what the parts need done after each step of the optimizer.

        That is each module's `after_update`, with its tallies summed over the `world`, and then the
        regularizers' constraints. A model with a `Clock` needs `done`, the share of the run so far.
        """


class Adapter(Part):
    """Changes a model in place. Override `initialise`, `apply` or `lr_scale`."""

    kind = "adapter"

    lasting: ClassVar[bool] = True
    """Whether it changes what the model computes, so `model.from` inherits and `export` merges it.

    Any weights that are frozen beside it are written to a run once, and not in each checkpoint.
    """

    lr_factor: ClassVar[float] = 1
    """How many times the usual rate of fine-tuning suits it. Presets multiply their own by it."""

    def initialise(self, model: Network) -> None:
        """Draw the fresh weights in another way. Those of `model.from` then replace them."""

    def apply(self, model: Network) -> None:
        """Wrap, replace or freeze modules, after the weights of `model.from` have arrived.

        It is called on opening a run too, before the run's weights are read. So it has to make
        the same modules whatever the weights hold.
        """

    def lr_scale(self, model: Network, weight: Weight) -> float:
        """What to multiply the learning rate of one weight by, under any optimizer."""
        return 1.0

    def disabled(self, model: Network) -> AbstractContextManager[None] | None:
        """A block in which the model computes what it did before `apply`, however it has learned.

        With one, an objective that needs the starting model does not build a second.
        """
        return None

    def merged(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor] | None:
        """The state dict of a model that computes the same without it, if there is one.

        The result is used only if it gives the outputs of the model at hand.
        """
        return None

    def conflicts(self, spec: Spec) -> Iterable[str]:
        methods = ("initialise", "apply", "lr_scale")
        if all(getattr(type(self), name) is getattr(Adapter, name) for name in methods):
            yield f"{type(self).__name__} would do nothing. Override apply, initialise or lr_scale."
