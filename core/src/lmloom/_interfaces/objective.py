"""What training minimises, and what evaluation reports."""

from __future__ import annotations

import abc
import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lmloom._interfaces.batch import Batch, Loss
from lmloom._interfaces.data import Example
from lmloom._interfaces.encoder import Blueprint
from lmloom._interfaces.network import Network
from lmloom._interfaces.part import Part
from lmloom._runtime.distributed import SINGLE_PROCESS, World

if TYPE_CHECKING:
    from lmloom._interfaces.spec import Spec


class Objective(Part):
    """Says how wrong a model is on a batch. Implement `loss`.

    The other methods suit any objective that trains a model to predict the next token.
    """

    kind = "objective"

    masked: bool = False
    """Whether it predicts hidden tokens from both sides. Its model gives strings no probability.

    The model then takes `tokenizer.mask` as an input, and batches are a token short of the context,
    which leaves room to encode a row's first input together with all of its targets.
    """

    upper_bound: bool = False
    """Whether the `nats` of `measure` are an upper bound on the text's, as a diffusion model's are.

    Its figures then rank beside a causal model's, and can show it to be better but never worse.
    """

    decoder: str | None = None
    """The name of the decoder that its models write with, if the usual one cannot."""

    outputs: tuple[str, ...] = ("tokens",)
    """The `outputs` of the heads that it can train."""

    answers: int | None = 1
    """How many answers to one context it compares, each in its row. With None, any will do."""

    @property
    def has_teacher(self) -> bool:
        """Whether `annotate` supplies targets, so that examples may go without their own."""
        return False

    @property
    def answer_tokens(self) -> int:
        """If it has the model answer prompts, the room that an answer needs in the context."""
        return 0

    @property
    def needs_prepare(self) -> bool:
        """Whether `loss` would miss something on a batch that `prepare` has not seen."""
        return type(self).prepare is not Objective.prepare

    @abc.abstractmethod
    def loss(self, model: Network, batch: Batch) -> Loss:
        """The summed loss and its number of terms, never a mean."""

    def prepare(self, model: Network, batch: Batch, done: float) -> Iterable[Batch]:
        """The batches to train on in place of `batch`, one update each.

        `done` is the share of the run that is over, from 0 to 1.
        """
        return [batch]

    def build(self, blueprint: Blueprint) -> nn.Module | None:
        """Weights of the objective's own, which `loss` finds at `model.objective`."""
        return None

    def set_up(self, model: Network) -> None:
        """Before training, get what it needs, such as a teacher, or raise `LmloomError`.

        It must not train the model.
        """

    def vet(self, examples: Iterable[Example]) -> None:
        """Raise `LmloomError` for an example that it could not use. `check` calls it too."""

    def annotate(self, model: Network, examples: Sequence[Example]) -> Iterable[Tensor]:
        """Work to do once for each example, such as asking a teacher.

        Each tensor has a row for each target of its example. `loss` finds them at
        `batch.pick(batch.extras["notes"])`, and so does `measure`.
        """
        return []

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if spec.encoder.direction == "bidirectional" and spec.head.outputs == "tokens":
            yield (
                "a bidirectional encoder sees the next token, so it cannot learn to predict it. "
                'Set encoder.direction to "causal" or "prefix".'
            )

    def token_log_probs(self, model: Network, batch: Batch) -> Tensor:
        """What `score` adds up: a log-probability for each scored token, as `batch.pick` orders."""
        return model.token_log_probs(batch.pick(model.encode(batch)), batch.pick(batch.targets))

    def measure(self, model: Network, batch: Batch) -> Mapping[str, Any]:
        """Sums over one held-out batch. The core adds them up for `figures`, and joins lists."""
        return model.measure(batch.pick(model.encode(batch)), batch.pick(batch.targets))

    def figures(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """What `eval` reports, from the sums and the text's `tokens`, `words` and `bytes`."""
        nats, tokens = totals["nats"], totals["tokens"]
        return {
            "tokens": tokens,
            "bytes": totals["bytes"],
            "loss": nats / tokens,
            "perplexity": perplexity(nats / tokens),
            "word_perplexity": perplexity(nats / totals["words"]),
            "bits_per_byte": nats / math.log(2) / totals["bytes"],
        }

    def figure_directions(self) -> Mapping[str, str]:
        return dict.fromkeys(("loss", "perplexity", "word_perplexity", "bits_per_byte"), "lower")

    def criterion(self, figures: Mapping[str, Any]) -> float:
        """The figure whose lowest value picks the best checkpoint and stops training early."""
        return float(figures.get("projection_loss", figures["loss"]))


_preparing = ContextVar("preparing", default=SINGLE_PROCESS)


def gathered(values: Tensor) -> Tensor:
    """In `prepare`, join this process's `values`, [rows, ...], with those of the others, in order.

    So a rank or a quantile is that of the whole step, however many processes share it.
    """
    world = _preparing.get()
    if world.size == 1:
        return values.detach()
    shares = world.all_gather(values.detach().cpu())
    return torch.cat([share for share in shares if share is not None]).to(values.device)


@contextlib.contextmanager
def gathering(world: World) -> Iterator[None]:
    """A block in which `gathered` reaches all processes, even those that have nothing to give."""
    token = _preparing.set(world)
    try:
        yield
    finally:
        _preparing.reset(token)
    while any(share is not None for share in world.all_gather(None)):
        pass


def perplexity(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)
