"""One step of training: a batch goes in, and the weights move.

Losses are sums, and the gradient is divided once for each update. So every target weighs the same
however a batch is split, be it for gradient accumulation or between processes.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import attrs
import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import (
    Batch,
    Carry,
    Loss,
    State,
    map_state,
    tensors_in,
    with_classes_of,
    without_padding,
)
from lmloom._interfaces.callback import FlopMeter, Progress, declared_flops
from lmloom._interfaces.network import Network
from lmloom._interfaces.objective import gathering
from lmloom._interfaces.optimizer import Optimizer, Weight
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.regularizer import collecting, having
from lmloom._model.inputs import as_packed
from lmloom._model.network import inference
from lmloom._model.updates import AfterUpdate, Clocks, Tallies
from lmloom._registry.discovery import catalog
from lmloom._runtime.devices import autocast, random_state, seeded, set_random_state
from lmloom._training.acceleration import own_tables
from lmloom._training.logger import Means


class Step:
    """Takes the steps of a model, as its spec says. It knows nothing of the loop around it.

    `progress` counts the steps, `flops` their arithmetic, and `means` has their losses and reports.
    `on_gradients` is called before each update. `done` gives each step's share of the run.
    """

    def __init__(self, replica: Replica, progress: Progress | None = None) -> None:
        self.replica, self.model, self.world = replica, replica.model, replica.world
        self.spec = self.model.spec
        self.progress = progress or Progress(model=self.model, steps=1)
        self.flops = _new_flop_meter()
        self.progress.flops = self.flops.total
        self.means = Means(self.world)
        self.on_gradients: Callable[[], None] = lambda: None
        steps = self.progress.steps
        self.done: Callable[[int], float] = lambda step: step / steps

        assert self.spec.optimizer  # A spec for training is refused without one.
        self._part = self.spec.optimizer
        self._weights = replica.weights()
        self._parameters = [weight.parameter for weight in self._weights]
        tables = own_tables(self.model, self._weights)
        others = [weight for weight in self._weights if weight not in tables]
        self._main = _build_optimizers(self._part, self.model, others)
        self._of_tables = []
        if tables and (own := self.spec.model.embedding.optimizer):
            self._of_tables = _build_optimizers(own, self.model, tables)
        self._optimizers = [*self._main, *self._of_tables]
        self._base_rates = [group["lr"] for group in _groups(self._optimizers)]
        self._buffers = [module._buffers for module in self.model.modules() if module._buffers]
        self._carried: State = None  # of this process's rows, for truncated BPTT
        self.after_update, self._tallies = AfterUpdate(replica), Tallies()
        self._clocks, self._updates = Clocks(self.model), 0

    # From a batch to its gradients, in the order of the calls

    def take(
        self, batch: Batch, validation_losses: Sequence[float] = (), *, count: bool = False
    ) -> None:
        """Train on the batch of all processes. With `count`, its FLOPs are never estimated."""
        progress = self.progress
        self._set_rates(validation_losses)
        self._clocks.set(self.done(progress.step))
        always = count or self.spec.train.count_every_step
        passes = self.passes(batch)
        with self.flops.counting(passes, progress, self.replica, self._state, always=always):
            rows = self.world.shard(len(batch.ids), batch.group)
            on_host = attrs.evolve(batch, carry=None).rows(rows)
            carry = batch.carry and Carry(self._carried if batch.carry.follows else None)
            if carry and any(len(state) != len(on_host.ids) for state in tensors_in(carry.before)):
                raise LmloomError("loader: rows that carry a state on have to stay as many")
            own = attrs.evolve(on_host, carry=carry).to(self.model.device)

            tokens = 0
            for prepared in self._prepare(own):
                _refuse_if_state_is_lost(own, prepared)
                self.update(prepared)
                if prepared:  # To count on the host spares a GPU the wait.
                    tokens += int((on_host if prepared is own else prepared).scored_mask.sum())

            self._carried = carry and carry.after
            progress.step += 1
            progress.tokens += self.world.total(tokens)
        progress.flops = self.flops.total
        self._clocks.set(self.done(progress.step))  # for validation, and for the checkpoints

    def passes(self, batch: Batch) -> list[Batch]:
        """What the encoder will read of a batch, by which a step is priced."""
        if batch.real is None:
            return [batch]
        micro_batches = self._split(attrs.evolve(batch, carry=None))
        packs = self.spec.data and self.spec.data.pack
        return [*map(as_packed, micro_batches)] if packs else micro_batches

    def _set_rates(self, validation_losses: Sequence[float]) -> None:
        step, steps, schedule = self.progress.step, self.progress.steps, self.spec.schedule
        factor = schedule.factor(step, steps, validation_losses) if schedule else 1 - step / steps
        first = 0 if schedule else len(_groups(self._main))  # Those have their own way.
        groups = _groups(self._optimizers)[first:]
        for group, rate in zip(groups, self._base_rates[first:], strict=True):
            group["lr"] = rate * factor

    def _prepare(self, batch: Batch) -> Iterator[Batch | None]:
        """Yield the batches that the objective makes of one. Most leave it as it is.

        A process that has fewer batches than another, or no rows at all, makes up with None.
        """
        objective = self.spec.objective

        def own() -> Iterator[Batch]:  # As a generator, it runs only inside the blocks below.
            if len(batch.ids):
                yield from objective.prepare(self.model, batch, self.done(self.progress.step))

        batches = own()
        while True:
            with contextlib.ExitStack() as stack:
                if objective.needs_prepare:
                    stack.enter_context(self.replica.usable())
                    stack.enter_context(gathering(self.world))
                stack.enter_context(self.means.collecting(in_any_mode=False))
                prepared = next(batches, None)
            if not self.world.any(prepared is not None):
                return
            yield prepared

    def update(self, batch: Batch | None) -> None:
        """Move the weights by a prepared batch. As in torch, the optimizer gets a closure."""
        device, is_first = self.model.device, True
        rng_state = random_state(device)

        def closure() -> Tensor:
            nonlocal is_first
            set_random_state(rng_state, device)  # A second call has the same dropout.
            loss = self.compute_gradients(batch, logged=is_first)
            if is_first:
                with declared_flops(0):  # Callbacks only watch.
                    self.on_gradients()
            is_first = False
            return loss

        with self.flops.charging("optimizer"):
            self._part.step(self._main, closure)
            for optimizer in self._of_tables:
                optimizer.step()
            self._finish_update()

    def _finish_update(self) -> None:
        tallies, self._tallies = self._tallies, Tallies()
        self._updates += 1
        if not self.after_update:
            return
        if self._updates <= 2:  # After that, it is checked with each checkpoint.
            self.after_update.refuse_if_frozen_changed()
        with seeded(self.spec.seed + self.progress.step, self.model.device):  # All processes agree.
            self.after_update(tallies)

    def compute_gradients(self, batch: Batch | None, *, logged: bool = True) -> Tensor:
        """Set each weight's `grad` to that of the mean loss, clipped, and return that loss."""
        for parameter in self._parameters:
            parameter.grad = None
        micro_batches = self._split(batch) if batch else []
        with self.flops.charging("passes"):
            losses = self._accumulate(micro_batches, logged=logged)

        totals = [loss.total for loss in losses] or [torch.zeros((), device=self.model.device)]
        total = self.world.all_reduce(torch.stack(totals).sum().float())
        terms = self.world.total(sum(loss.terms for loss in losses))
        scale = self.world.size / max(terms, 1)  # The replica has averaged over the processes.
        self._add_weight_penalties(scale)
        self._scale_and_clip(scale)

        if batch and batch.carry and micro_batches:  # The state goes on, and its gradient stops.
            states = [micro.carry.after for micro in micro_batches if micro.carry]
            batch.carry.after = map_state(lambda *rows: torch.cat(rows).detach(), *states)
        return Loss(total, terms).mean

    def _split(self, batch: Batch) -> list[Batch]:
        """The micro-batches, each of which is one forward and one backward pass."""
        options = self.spec.train
        size = math.ceil(options.batch_size / self.world.size)
        if not (options.pass_tokens and self.model.device.type == "cpu"):
            return [*batch.split(size)]
        fitting = max(options.pass_tokens // (batch.group * batch.ids.shape[1]), 1)
        return [*map(without_padding, batch.split(min(size, fitting)))]

    def _accumulate(self, micro_batches: Sequence[Batch], *, logged: bool) -> list[Loss]:
        """Add up the gradients of the micro-batches, and return their losses."""
        model, losses = self.model, []

        def loss_of(batch: Batch, *, counts: bool = True) -> Tensor:
            with (
                autocast(model.device, self.spec.train.precision),
                collecting(pass_on=None) as reports,
            ):
                total, terms = cast(Loss, model(batch, _prepared=True))
            if not counts:
                return 0 * total
            losses.append(Loss(total.detach(), terms))
            if logged:
                self.means.add_loss(losses[-1], reports)
                self._tallies.add(reports.tallies)
            return total

        with collecting(pass_on=None):  # A part that checkpoints itself reports again in backward.
            self.replica.backward(micro_batches, loss_of)
        return losses

    def _add_weight_penalties(self, scale: float) -> None:
        """Add the penalties' gradients to the others, which are yet to be scaled by `scale`."""
        for regularizer in having("weight_penalty", self.spec.regularizer):
            penalty = regularizer.weight_penalty(self._weights) / scale
            gradients = torch.autograd.grad(penalty, self._parameters, allow_unused=True)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                if gradient is not None:
                    parameter.grad = gradient + (0 if parameter.grad is None else parameter.grad)

    def _scale_and_clip(self, scale: float) -> None:
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad.values())
            elif parameter.grad is not None:
                gradients.append(parameter.grad)
        norm = self.progress.grad_norm = scale * self.replica.norm(gradients)
        clip = self.spec.train.clip
        clipping = (clip / (norm + 1e-6)).clamp(max=1) if clip else 1
        if gradients:
            torch._foreach_mul_([*map(self.replica.local, gradients)], scale * clipping)

    # Between steps

    @property
    def knows_done(self) -> bool:
        """Whether a part is told how far the run has come, so that its work may depend on it."""
        return bool(self._clocks) or self.spec.objective.needs_prepare

    @property
    def learning_rate(self) -> Any:
        return _groups(self._optimizers)[0]["lr"]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """A block in which the model holds the weights that the optimizer wants kept."""
        kept = self._part.kept_weights(self._main)
        training = {parameter: parameter.detach().clone() for parameter in kept}
        try:
            _assign(kept)
            self.after_update.constrain(only=kept)
            yield
        finally:
            _assign(training)

    def _state(self) -> list[Tensor]:
        """The tensors that a step may change: weights, buffers, and what the optimizers keep."""
        kept = (state for optimizer in self._optimizers for state in optimizer.state.values())
        found = [*self._parameters]
        for values in (*self._buffers, *kept):
            for value in values.values() if isinstance(values, dict) else [values]:
                found += [value] if isinstance(value, Tensor) else tensors_in(value)
        return found

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """What the next step needs beside the weights. The stored format fixes these keys."""
        shares = self.world.all_gather(map_state(Tensor.cpu, self._carried))
        shares = [share for share in shares if share is not None] or [None]
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {
            "carried": map_state(lambda *rows: torch.cat(rows), *shares),
            "updater": {"optimizers": optimizers, "sums": self.means.totals()},
            "flop_meter": self.flops.state_dict(),
            "random": self.world.all_gather(random_state(self.model.device)),
        }

    def place(self, keys: Sequence[Any], tensor: Tensor) -> Tensor:
        """What this process keeps of the tensor at `keys` in a state dict.

        An optimizer's state is held as its weight is, unless it is a counter.
        """
        match keys:
            case "updater", "optimizers", which, "state", int(index), name, *_ if name != "step":
                groups = self._optimizers[which].param_groups
                weight = [parameter for group in groups for parameter in group["params"]][index]
                if tensor.ndim or not weight.ndim:
                    return self.replica.spread(weight, tensor)
        return tensor

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        world, device = self.world, self.model.device
        self.flops.load_state_dict(state["flop_meter"])
        self.progress.flops = self.flops.total
        for optimizer, own in zip(self._optimizers, state["updater"]["optimizers"], strict=True):
            optimizer.load_state_dict(own)
        if world.is_main:
            self.means.sums = state["updater"]["sums"]
        if state["carried"] is not None:
            own = map_state(lambda rows: rows[world.shard(len(rows))].to(device), state["carried"])
            with self.replica.usable(), inference(self.model):
                _, sample = self.model.advance(torch.zeros(1, 1, dtype=torch.long, device=device))
            self._carried = with_classes_of(sample, own)
        if world.rank < len(state["random"]):  # A new process keeps the numbers of its seed.
            set_random_state(state["random"][world.rank], device)


def _refuse_if_state_is_lost(batch: Batch, prepared: Batch | None) -> None:
    """Some of a batch's rows cannot carry on the recurrent state of all."""
    if not (batch.carry and prepared and prepared.carry):
        return
    if prepared.carry is not batch.carry and batch.carry.after is None:
        raise LmloomError(
            "the objective trains on some rows of a batch without having encoded them all, so "
            'their recurrent state would be lost. Set loader = "windows".'
        )


def _new_flop_meter() -> FlopMeter:
    installed = (entry.load() for entry in catalog().entries if entry.kind == FlopMeter.kind)
    meter = next(installed, FlopMeter)()
    assert isinstance(meter, FlopMeter)
    return meter


def _build_optimizers(
    part: Optimizer, model: Network, weights: Sequence[Weight]
) -> list[torch.optim.Optimizer]:
    """The torch optimizers, which between them hold each weight once, at its adapters' rate."""
    built = part.build(weights)
    optimizers = [built] if isinstance(built, torch.optim.Optimizer) else list(built)
    adapters = model.spec.adapter
    scales = {
        weight.parameter: math.prod(adapter.lr_scale(model, weight) for adapter in adapters)
        for weight in weights
    }
    if set(scales.values()) != {1}:
        for optimizer in optimizers:
            groups = optimizer.param_groups
            groups[:] = [piece for group in groups for piece in _split_by_scale(group, scales)]
    held = collections.Counter(p for group in _groups(optimizers) for p in group["params"])
    for weight in weights:
        if (count := held[weight.parameter]) != 1:
            raise LmloomError(f"{part} must hold {weight.name} once, not {count} times")
    return optimizers


def _groups(optimizers: Iterable[torch.optim.Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _split_by_scale(
    group: dict[str, Any], scales: Mapping[Tensor, float]
) -> Iterator[dict[str, Any]]:
    """A parameter group for each scale of the learning rate."""
    by_scale = collections.defaultdict(list)
    for index, parameter in enumerate(group["params"]):
        by_scale[scales.get(parameter, 1)].append(index)
    for scale, indices in by_scale.items() or [(1, [])]:
        lists = (key for key in ("params", "param_names") if key in group)
        own = {key: [group[key][index] for index in indices] for key in lists}
        yield group | own | {"lr": group["lr"] * scale}


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)
