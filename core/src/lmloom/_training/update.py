"""From a batch to new weights."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lmloom._devices import autocast, random_state, set_random_state
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch, Loss
from lmloom._interfaces.optimizer import Optimizer
from lmloom._interfaces.regularizer import having
from lmloom._interfaces.reports import listening
from lmloom._interfaces.state import map_state
from lmloom._network.network import Network


class Meter:
    """Means since they were last taken. The sums stay on their device until then."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, name: str, total: Tensor, terms: int) -> None:
        before, count = self.sums.get(name, (0.0, 0))
        self.sums[name] = before + total.detach().float(), count + terms

    def take(self) -> dict[str, float]:
        sums, self.sums = self.sums, {}
        return {name: float(total) / max(terms, 1) for name, (total, terms) in sums.items()}


class Updater:
    """Holds the torch optimizers, and gives them the gradient of the mean loss per term."""

    def __init__(self, model: Network, part: Optimizer) -> None:
        self.model, self.part, self.options = model, part, model.spec.train
        self.weights = model.weights()
        built = part.build(self.weights)
        self.optimizers = [built] if isinstance(built, torch.optim.Optimizer) else list(built)
        self.rates = [group["lr"] for group in self.groups]
        self.meter = Meter()
        held = collections.Counter(p for group in self.groups for p in group["params"])
        for weight in self.weights:
            if held[weight.parameter] != 1:
                raise LmloomError(
                    f"{part} must hold {weight.name} once, not {held[weight.parameter]} times"
                )

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self.groups, self.rates, strict=True):
            group["lr"] = rate * factor

    def prepared(self, batch: Batch, done: float) -> Iterator[Batch]:
        """The objective's batches, one at a time. What it reports on the way is logged."""
        batches = None
        while True:
            with listening() as reports:
                batches = batches or iter(
                    self.model.spec.objective.prepare(self.model, batch, done)
                )
                following = next(batches, None)
            for name, value, _ in reports:
                self.meter.add(name, value, 1)
            if following is None:
                return
            yield following

    def update(self, batch: Batch) -> None:
        """One step. Only its first pass is logged, and any replay draws the same random numbers."""
        device, meters = batch.ids.device, iter([self.meter])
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

    def backward(self, batch: Batch, meter: Meter) -> Tensor:
        """Set the gradients, accumulated over the parts of `batch` and clipped."""
        parameters = [weight.parameter for weight in self.weights]
        for parameter in parameters:
            parameter.grad = None
        parts = list(batch.split(self.options.batch_size))
        losses = [self._accumulate(part, meter) for part in parts]
        loss = Loss(torch.stack([each.total for each in losses]).sum(), sum(n for _, n in losses))
        if gradients := [p.grad for p in parameters if p.grad is not None]:
            torch._foreach_div_(gradients, max(loss.terms, 1))
        for regularizer in having("weight_penalty", self.model.spec.regularizer):
            regularizer.weight_penalty(self.weights).backward()
        if self.options.clip:
            torch.nn.utils.clip_grad_norm_(parameters, self.options.clip)
        if batch.carry:  # Truncated BPTT: the state goes on, and its gradient stops here.
            states = [part.carry.after for part in parts if part.carry]
            batch.carry.after = map_state(lambda *rows: torch.cat(rows).detach(), *states)
        return loss.mean

    def _accumulate(self, batch: Batch, meter: Meter) -> Loss:
        with autocast(batch.ids.device, self.options.precision), listening() as reports:
            total, terms = self.model(batch)
        if total.requires_grad:
            total.backward()
        meter.add("loss", total, terms)
        for name, value, _ in reports:
            meter.add(name, value * terms, terms)
        return Loss(total.detach(), terms)

    def state(self) -> dict[str, Any]:
        sums = {name: (float(total), terms) for name, (total, terms) in self.meter.sums.items()}
        return {"optimizers": [each.state_dict() for each in self.optimizers], "sums": sums}

    def restore(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.meter.sums = state["sums"]


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)
