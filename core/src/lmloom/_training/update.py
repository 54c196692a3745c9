"""From a batch to new weights."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmloom._devices import autocast, random_state, set_random_state
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch, Loss
from lmloom._interfaces.optimizer import Optimizer
from lmloom._interfaces.regularizer import having
from lmloom._interfaces.reports import listening
from lmloom._interfaces.state import map_state
from lmloom._network.network import Network
from lmloom._team import ALONE, Team
from lmloom._training.meter import Meter


class _Member(nn.Module):
    """What DistributedDataParallel wraps. It waits for a gradient from every member in every step,
    and the `anchor` gives one even where there are no rows, or none that reach a weight."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model, self.anchor = model, nn.Parameter(torch.zeros((), device=model.device))

    def forward(self, batch: Batch | None) -> tuple[Tensor, int]:
        total, terms = self.model(batch, prepared=True) if batch else (0, 0)
        return total + 0 * self.anchor, terms


class Updater:
    """Holds the torch optimizers, and gives them the gradient of the mean loss per term.

    In a team each member has its share of a batch, which is None if there are too few rows.
    """

    def __init__(self, model: Network, part: Optimizer, team: Team = ALONE) -> None:
        self.model, self.part, self.team, self.options = model, part, team, model.spec.train
        self.weights = model.weights()
        built = part.build(self.weights)
        self.optimizers = [built] if isinstance(built, torch.optim.Optimizer) else list(built)
        self.rates = [group["lr"] for group in self.groups]
        self.meter = Meter(team)
        held = collections.Counter(p for group in self.groups for p in group["params"])
        for weight in self.weights:
            if held[weight.parameter] != 1:
                raise LmloomError(
                    f"{part} must hold {weight.name} once, not {held[weight.parameter]} times"
                )
        self.forward: Callable[..., Any] = functools.partial(model, prepared=True)
        if team.size > 1:
            self.forward = DistributedDataParallel(_Member(model), find_unused_parameters=True)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self.groups, self.rates, strict=True):
            group["lr"] = rate * factor

    def prepared(self, batch: Batch | None, done: float) -> Iterator[Batch | None]:
        """The objective's batches, while any member has one. Its reports on the way are logged."""
        batches, prepare = None, self.model.spec.objective.prepare
        while True:
            with listening(None) as reports:
                batches = batches or iter(prepare(self.model, batch, done) if batch else ())
                following = next(batches, None)
            for name, value, _ in reports:
                self.meter.add(name, value, 1)
            if not self.team.count(following is not None):
                return
            yield following

    def update(self, batch: Batch | None) -> None:
        """One step. Only its first pass is logged, and any replay draws the same random numbers."""
        device, meters = self.model.device, iter([self.meter])
        start = random_state(device)

        def backward() -> Tensor:
            set_random_state(start, device)
            return self.backward(batch, next(meters, Meter()))

        self.part.step(self.optimizers, backward)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model holds the weights that the optimizer wants kept, and then its own again."""
        kept = self.part.kept_weights(self.optimizers)
        training = {parameter: parameter.detach().clone() for parameter in kept}
        try:
            _assign(kept)
            yield
        finally:
            _assign(training)

    def backward(self, batch: Batch | None, meter: Meter) -> Tensor:
        """Set the gradients, accumulated over the parts of `batch` and clipped."""
        parameters, team = [weight.parameter for weight in self.weights], self.team
        for parameter in parameters:
            parameter.grad = None
        parts = list(batch.split(math.ceil(self.options.batch_size / team.size))) if batch else []
        earlier, last = parts[:-1], parts[-1] if parts else None
        with getattr(self.forward, "no_sync", contextlib.nullcontext)():
            losses = [self._accumulate(part, meter) for part in earlier]
        totals, terms = zip(*losses, self._accumulate(last, meter), strict=True)
        loss = Loss(team.summed(torch.stack(totals).sum().float()), team.count(sum(terms)))
        share = team.size / max(loss.terms, 1)  # of each term. DDP gives the mean over the team.
        for regularizer in having("weight_penalty", self.model.spec.regularizer):
            _add_gradient(regularizer.weight_penalty(self.weights) / share, parameters)
        if gradients := [p.grad for p in parameters if p.grad is not None]:
            _rescale(gradients, share, self.options.clip)
        if batch and batch.carry:  # Truncated BPTT: the state goes on, and its gradient stops here.
            states = [part.carry.after for part in parts if part.carry]
            batch.carry.after = map_state(lambda *rows: torch.cat(rows).detach(), *states)
        return loss.mean

    def _accumulate(self, batch: Batch | None, meter: Meter) -> Loss:
        device = batch.ids.device if batch else self.model.device
        with autocast(device, self.options.precision), listening(None) as reports:
            total, terms = self.forward(batch)
        if total.requires_grad:
            with listening(None):  # A layer that is recomputed would report again.
                total.backward()
        meter.add("loss", total, terms)
        for name, value, _ in reports:
            meter.add(name, value * terms, terms)
        return Loss(total.detach(), terms)

    def state(self) -> dict[str, Any]:
        optimizers = [each.state_dict() for each in self.optimizers]
        return {"optimizers": optimizers, "sums": self.meter.totals()}

    def restore(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.meter.sums = state["sums"] if self.team.leads else {}


def _rescale(gradients: list[Tensor], scale: float, clip: float) -> None:
    """Multiply by `scale` and then limit the norm to `clip`, in one pass."""
    if not clip:
        torch._foreach_mul_(gradients, scale)
        return
    norm = scale * nn.utils.get_total_norm(gradients)
    torch._foreach_mul_(gradients, scale * (clip / (norm + 1e-6)).clamp(max=1))


def _add_gradient(penalty: Tensor, parameters: Sequence[Tensor]) -> None:
    """As `penalty.backward()` would, but unseen by DDP, whose step is over."""
    gradients = torch.autograd.grad(penalty, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            parameter.grad = gradient + (0 if parameter.grad is None else parameter.grad)


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)
