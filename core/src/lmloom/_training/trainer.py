"""The training loop. Runs differ in their data and their objective, never in this.

Losses are sums, and the gradient is divided once for each update. So every target weighs the same
however a batch is split, be it for gradient accumulation or between processes.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor

from lmloom._errors import Diverged, Interrupted, LmloomError
from lmloom._flops.counter import OPTIMIZER, Counter, charged_to, declared_flops
from lmloom._inference.evaluation import OnProgress
from lmloom._interfaces.batch import Batch, Loss, without_padding
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.reports import collecting
from lmloom._interfaces.state import Carry, State, map_state, with_classes_of
from lmloom._model.network import Network, inference
from lmloom._model.recomputation import refuse_if_misrecomputed
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK, autocast, random_state, set_random_state
from lmloom._runtime.shards import local
from lmloom._training.checkpoints import Checkpointer, Keys
from lmloom._training.flops import FlopMeter
from lmloom._training.logger import Logger, Meter
from lmloom._training.optimization import Optimizers
from lmloom._training.parallel import Parallel
from lmloom._training.signals import deferred_signals
from lmloom._training.validation import Validation, ValidationHistory

LOG_EVERY = 10  # steps


class Trainer:
    """Trains `model` as its spec says. `progress` counts the steps, and callbacks get to see it."""

    def __init__(
        self,
        model: Network,
        progress: Progress | None = None,
        *,
        validation: Validation | None = None,
        checkpointer: Checkpointer | None = None,
        console: Console | None = None,
        parallel: Parallel[Any] | None = None,
    ) -> None:
        self.parallel = parallel or Parallel(model)
        self.model, self.options = model, model.spec.train
        self.world = self.parallel.world
        self.progress = progress or Progress(model=model, steps=1)
        self.optimizers = Optimizers(self.parallel)
        self.validation, self.validations = validation, ValidationHistory(self.options.patience)
        self.checkpointer = checkpointer or Checkpointer()
        self.logger = Logger(
            self.progress, self.checkpointer.log, console or Console(False), self.parallel
        )
        self.flops = FlopMeter()
        self.recurrent_state: State = None  # of this process's rows, for truncated BPTT
        self.interrupt = threading.Event()

    def fit(self, get_batch: Callable[[int], Batch]) -> None:
        """Train to the end, and leave the best weights in the model."""
        self.model.train()
        with self.logger.running(), deferred_signals(self.interrupt):
            stop = self.validate_and_save()  # A resumed run may still owe either.
            while not stop:
                self.take_step(get_batch)
                self.log_step()
                stop = self.validate_and_save()
        self.finish()

    # One step

    def take_step(
        self, get_batch: Callable[[int], Batch], *, count: bool = False
    ) -> Counter | None:
        """Returns its count of FLOPs, if it is one of the steps that are counted."""
        with self.logger.timing_step(), RNG_LOCK:
            batch = get_batch(self.progress.step)
            self.set_learning_rate()
            with self.flops.step(batch, self.progress, self.optimizers, always=count) as counter:
                self.train_step(batch)
            self.progress.flops = self.flops.total
        return counter

    def set_learning_rate(self) -> None:
        if schedule := self.model.spec.schedule:
            step, steps = self.progress.step, self.progress.steps
            self.optimizers.scale_learning_rates(
                schedule.factor(step, steps, self.validations.losses)
            )

    def train_step(self, global_batch: Batch) -> None:
        """Every process has the whole batch and trains on its own rows, if it has any."""
        rows = self.world.shard(len(global_batch.ids), global_batch.group)
        on_host = attrs.evolve(global_batch, carry=None).rows(rows)
        carry = global_batch.carry and Carry(
            self.recurrent_state if global_batch.carry.follows else None
        )
        batch = attrs.evolve(on_host, carry=carry).to(self.model.device)

        tokens = 0
        for prepared in self.prepare(batch if len(batch.ids) else None):
            self.update(prepared)
            if prepared:  # To count on the host spares a GPU the wait.
                tokens += int((on_host if prepared is batch else prepared).scored_mask.sum())

        self.recurrent_state = carry and carry.after
        self.progress.step += 1
        self.progress.tokens += self.world.total(tokens)

    def prepare(self, batch: Batch | None) -> Iterator[Batch | None]:
        """The objective may mask the batch, or make several from it. Most leave it as it is."""

        def own() -> Iterator[Batch]:
            done = self.progress.step / self.progress.steps
            yield from self.model.spec.objective.prepare(self.model, batch, done) if batch else ()

        batches, runs_model = own(), self.model.spec.objective.needs_prepare
        while True:
            with (
                self.parallel.usable() if runs_model else contextlib.nullcontext(),
                self.logger.meter.collecting(in_any_mode=False),
            ):
                prepared = next(batches, None)
            if not self.world.any(prepared is not None):
                return
            yield prepared

    def update(self, batch: Batch | None) -> None:
        """`optimizer.step(closure)`, as in torch. Most optimizers call the closure once."""
        rng_state, meter = random_state(self.model.device), self.logger.meter

        def closure() -> Tensor:
            nonlocal meter
            set_random_state(rng_state, self.model.device)  # A second call has the same dropout.
            loss = self.compute_gradients(batch, meter)
            if meter is self.logger.meter:
                with declared_flops(0):  # Callbacks only watch.
                    self.logger.notify("on_gradients")
            meter = Meter()  # It is not logged.
            return loss

        with charged_to(OPTIMIZER):
            self.optimizers.step(closure)

    def compute_gradients(self, batch: Batch | None, meter: Meter) -> Tensor:
        """Those of the mean loss, accumulated over micro-batches and clipped."""
        self.optimizers.zero_grad()
        micro_batches = self.split(batch) if batch else []
        with charged_to(""):
            losses = [
                self.forward_backward(micro_batch, meter, counts)
                for micro_batch, counts in self.parallel.passes(micro_batches)
            ]

        total = self.world.all_reduce(torch.stack([each.total for each in losses]).sum().float())
        terms = self.world.total(sum(each.terms for each in losses))
        scale = self.world.size / max(terms, 1)  # They have been averaged over the processes.
        self.optimizers.add_weight_penalties(self.model.spec.regularizer, scale)
        norm = self.progress.grad_norm = scale * self.optimizers.gradient_norm()
        clipping = (self.options.clip / (norm + 1e-6)).clamp(max=1) if self.options.clip else 1
        self.optimizers.scale_gradients(scale * clipping)

        if batch and batch.carry:  # Truncated BPTT: the state goes on, and its gradient stops here.
            states = [each.carry.after for each in micro_batches if each.carry]
            batch.carry.after = map_state(lambda *rows: torch.cat(rows).detach(), *states)
        return Loss(total, terms).mean

    def split(self, batch: Batch) -> list[Batch]:
        size, tokens = (
            math.ceil(self.options.batch_size / self.world.size),
            self.options.pass_tokens,
        )
        if not (tokens and batch.ids.is_cpu):
            return [*batch.split(size)]
        fitting = max(tokens // (batch.group * batch.ids.shape[1]), 1)
        return [*map(without_padding, batch.split(min(size, fitting)))]

    def forward_backward(self, batch: Batch | None, meter: Meter, counts: bool) -> Loss:
        with (
            autocast(self.model.device, self.options.precision),
            collecting(pass_on=None) as reports,
        ):
            total, terms = self.parallel(batch)
        if not counts:
            total, terms, reports = 0 * total, 0, []
        if total.requires_grad:
            with collecting(pass_on=None):  # A part that checkpoints itself would report again.
                total.backward()
        meter.add_loss(loss := Loss(total.detach(), terms), reports)
        return loss

    # After a step

    def log_step(self) -> None:
        row, step = None, self.progress.step
        if step == 1 or self.is_due(LOG_EVERY) or self.is_due(self.options.eval_every):
            refuse_if_misrecomputed(self.model)
            row = {"loss": 0.0} | self.logger.meter.take() | {"lr": self.optimizers.learning_rate}
            if not math.isfinite(row["loss"]):
                ruled_out = ", as when a target has probability 0" * math.isinf(row["loss"])
                self.diverged(f"the training loss is {row['loss']}{ruled_out}")
        self.logger.on_step(row)

    def validate_and_save(self) -> bool:
        """Each if it is due. Returns whether training is to stop."""
        step = self.progress.step
        if self.is_due(self.options.eval_every) and self.validations.last_step != step:
            self.validate()
        stop = self.is_finished or self.world.any(self.interrupt.is_set())
        if self.is_due(self.options.save_every) or self.validations.is_best(step) or stop:
            self.save_checkpoint()
        return stop

    def validate(self) -> None:
        self.check_weights()
        step, metrics = self.progress.step, None
        if validation := self.validation:
            self.world.broadcast(self.model.buffers())
            with (
                self.optimizers.evaluating(),
                self.parallel.usable(),
                self.logger.bar("validating", validation.size) as bar,
            ):
                try:
                    metrics = validation.run(self.model, self.interruptible(bar), self.world)
                except Interrupted:
                    return  # It will still be due on resuming.
            self.validations.losses.append(loss := validation.criterion(self.model, metrics))
            if math.isnan(loss):
                self.diverged("the validation loss is nan")
        self.validations.last_step = step
        with self.parallel.usable():
            self.logger.on_evaluate({"validation": metrics, "best": self.validations.is_best(step)})

    def save_checkpoint(self) -> None:
        self.logger.stop_timing()
        self.check_weights()
        # In this order, resuming makes good a crash between the two, as it saves again.
        self.checkpointer.save_latest(self.model, self.state_dict())
        if self.validations.is_best(self.progress.step):
            with self.optimizers.evaluating():
                self.checkpointer.save_best(self.model)
        self.world.barrier()  # If the others left now, torchrun would cut the save short.
        self.logger.notify("on_save")

    def finish(self) -> None:
        step, steps = self.progress.step, self.progress.steps
        if not self.is_finished:
            whereabouts = self.checkpointer.whereabouts()
            raise Interrupted(f"Stopped at step {step:,} of {steps:,}. {whereabouts}", self.model)
        self.logger.finish(self.options.patience if step < steps else None)
        self.checkpointer.finish(self.model)
        self.parallel.agree()
        self.model.zero_grad()
        self.model.eval()

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs beside the weights. The stored format fixes these keys."""
        progress, world = self.progress, self.world
        shares = world.all_gather(map_state(Tensor.cpu, self.recurrent_state))
        shares = [share for share in shares if share is not None] or [None]
        return {
            "progress": (progress.step, progress.tokens, progress.seconds, len(progress.history)),
            "validation": (self.validations.losses, self.validations.last_step),
            "carried": map_state(lambda *rows: torch.cat(rows), *shares),
            "updater": {
                "optimizers": self.optimizers.state_dict(),
                "sums": self.logger.meter.totals(),
            },
            "flop_meter": self.flops.state_dict(),
            "remarks": self.logger.callback_meter.totals(),
            "random": world.all_gather(random_state(self.model.device)),
        }

    def placed(self, keys: Keys, tensor: Tensor) -> Tensor:
        """What this process needs of a tensor in the state dict."""
        of_optimizer = keys[:2] == ("updater", "optimizers")
        return self.optimizers.placed(keys[2:], tensor) if of_optimizer else tensor

    def load_state_dict(self, state: dict[str, Any], history: list[dict[str, Any]]) -> None:
        """Rows of the history that were logged after the checkpoint will be logged again."""
        progress, world, device = self.progress, self.world, self.model.device
        progress.step, progress.tokens, progress.seconds, rows = state["progress"]
        if progress.step > progress.steps:
            raise LmloomError(
                f"the run is at step {progress.step:,}, past the {progress.steps:,} asked for"
            )
        self.flops = FlopMeter.from_state_dict(state.get("flop_meter"))
        progress.flops = self.flops.total
        progress.history[:] = history[:rows]
        self.validations.losses, self.validations.last_step = state["validation"]
        self.optimizers.load_state_dict(state["updater"]["optimizers"])
        if world.is_main:
            self.logger.meter.sums = state["updater"]["sums"]
            self.logger.callback_meter.sums = state.get("remarks", {})
        if state["carried"] is not None:
            own = map_state(lambda rows: rows[world.shard(len(rows))].to(device), state["carried"])
            with self.parallel.usable(), inference(self.model):
                _, sample = self.model.advance(torch.zeros(1, 1, dtype=torch.long, device=device))
            self.recurrent_state = with_classes_of(sample, own)
        if world.rank < len(state["random"]):  # A new process keeps the numbers of its seed.
            set_random_state(state["random"][world.rank], device)

    # When to act, and what can go wrong

    def is_due(self, every: int | None) -> bool:
        step = self.progress.step
        return step == self.progress.steps or bool(step and every and step % every == 0)

    @property
    def is_finished(self) -> bool:
        return self.validations.last_step >= self.progress.steps or self.validations.is_exhausted

    def interruptible(self, on_progress: OnProgress) -> OnProgress:
        def checked(done: int) -> None:
            if self.interrupt.is_set() and self.world.size == 1:  # Others would wait in vain.
                raise Interrupted
            on_progress(done)

        return checked

    def check_weights(self) -> None:
        refuse_if_misrecomputed(self.model)
        own = (name for name, p in self.model.named_parameters() if not local(p).isfinite().all())
        for name in filter(None, self.world.all_gather(next(own, None))):
            self.diverged(f"{name} is no longer finite")

    def diverged(self, symptom: str) -> NoReturn:
        raise Diverged(
            f"training diverged: by step {self.progress.step:,} {symptom}. "
            f"{self.checkpointer.whereabouts()} Try again with a lower optimizer.lr or train.clip."
        )
