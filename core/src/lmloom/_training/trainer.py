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

from lmloom._errors import Interrupted, LmloomError
from lmloom._inference.evaluation import OnProgress
from lmloom._interfaces.batch import Batch, Loss
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.reports import collecting
from lmloom._interfaces.state import State, map_state, with_classes_of
from lmloom._model.network import Network, inference
from lmloom._runtime.console import Console
from lmloom._runtime.devices import GENERATORS, autocast, random_state, set_random_state
from lmloom._runtime.distributed import SINGLE_PROCESS, DataParallel, World
from lmloom._training.checkpoints import Checkpointer
from lmloom._training.logger import Logger, Meter
from lmloom._training.optimization import Optimizers
from lmloom._training.signals import deferred_signals
from lmloom._training.validation import EarlyStopping, Validation

LOG_EVERY = 10  # steps


class Trainer:
    """Trains `model` as its spec says. `progress` counts the steps, and callbacks get to see it."""

    def __init__(
        self,
        model: Network,
        steps: int = 1,
        *,
        checkpointer: Checkpointer | None = None,
        console: Console | None = None,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self.model, self.options, self.world = model, model.spec.train, world
        self.forward = DataParallel(model, world)
        self.optimizers = Optimizers(model)
        self.checkpointer = checkpointer or Checkpointer()
        self.progress = Progress(model=model, steps=steps, folder=self.checkpointer.folder)
        self.logger = Logger(self.progress, self.checkpointer.log, console or Console(False), world)
        self.early_stopping = EarlyStopping(self.options.patience)
        self.recurrent_state: State = None  # of this process's rows, for truncated BPTT
        self.interrupt = threading.Event()

    def fit(self, batch_of: Callable[[int], Batch], validation: Validation | None) -> None:
        """Train to the end, and leave the best weights in the model."""
        self.model.train()
        with self.logger.running(), deferred_signals(self.interrupt):
            stop = self.validate_and_save(validation)  # A resumed run may still owe either.
            while not stop:
                with self.logger.step(), GENERATORS:
                    self.train_step(batch_of(self.progress.step))
                self.log_step()
                stop = self.validate_and_save(validation)
        self.finish()

    def train_step(self, batch: Batch) -> None:
        """Every process has the whole batch and trains on its own rows, if it has any."""
        progress, spec = self.progress, self.model.spec
        if spec.schedule:
            factor = spec.schedule.factor(progress.step, progress.steps, self.early_stopping.losses)
            self.optimizers.scale_learning_rates(factor)

        own = attrs.evolve(batch, carry=None).rows(self.world.shard(len(batch.ids), batch.group))
        if batch.carry and batch.carry.follows:
            batch.carry.before = self.recurrent_state
        on_device = attrs.evolve(own, carry=batch.carry).to(self.model.device)

        tokens = 0
        for prepared in self.prepare(on_device if len(own.ids) else None):
            self.update(prepared)
            if prepared:  # To count on the host spares a GPU the wait.
                tokens += int((own if prepared is on_device else prepared).scored_mask.sum())

        self.recurrent_state = batch.carry and batch.carry.after
        progress.step += 1
        progress.tokens += self.world.total(tokens)

    def prepare(self, batch: Batch | None) -> Iterator[Batch | None]:
        """The objective may mask the batch or make several from it. Most leave it as it is."""
        objective, done = self.model.spec.objective, self.progress.step / self.progress.steps
        batches = None
        while True:
            with self.logger.meter.collecting(in_any_mode=False):
                batches = batches or iter(
                    objective.prepare(self.model, batch, done) if batch else ()
                )
                prepared = next(batches, None)
            if not self.world.total(prepared is not None):  # All go on while any has one.
                return
            yield prepared

    def update(self, batch: Batch | None) -> None:
        """The optimizer calls for the gradients, and steps. Most call once, and some again."""
        device, meters = self.model.device, iter([self.logger.meter])
        generators = random_state(device)

        def backward() -> Tensor:
            set_random_state(generators, device)  # A second pass has the same dropout,
            return self.backward(batch, next(meters, Meter()))  # and is not logged.

        self.optimizers.step(backward)

    def backward(self, batch: Batch | None, meter: Meter) -> Tensor:
        """Set the gradients of the mean loss, accumulated over micro-batches and clipped."""
        self.optimizers.zero_grad()
        size = math.ceil(self.options.batch_size / self.world.size)
        micro_batches: list[Batch | None] = [*batch.split(size)] if batch else [None]
        losses = []
        for micro_batch in micro_batches:
            with self.forward.synchronising(micro_batch is micro_batches[-1]):
                with (
                    autocast(self.model.device, self.options.precision),
                    collecting(None) as reports,
                ):
                    loss = Loss(*self.forward(micro_batch))
                if loss.total.requires_grad:
                    with collecting(None):  # A layer that is recomputed would report again.
                        loss.total.backward()
            meter.add_loss(loss, reports)
            losses.append(Loss(loss.total.detach(), loss.terms))

        total = self.world.all_reduce(torch.stack([each.total for each in losses]).sum().float())
        terms = self.world.total(sum(each.terms for each in losses))
        scale = self.world.size / max(terms, 1)  # DDP has taken the mean over the processes.
        self.optimizers.add_weight_penalties(self.model.spec.regularizer, scale)
        self.optimizers.scale_and_clip_gradients(scale, self.options.clip)

        if batch and batch.carry:  # Truncated BPTT: the state goes on, and its gradient stops here.
            states = [each.carry.after for each in micro_batches if each and each.carry]
            batch.carry.after = map_state(lambda *rows: torch.cat(rows).detach(), *states)
        return Loss(total, terms).mean

    def log_step(self) -> None:
        row = None
        if (
            self.progress.step == 1
            or self.is_due(LOG_EVERY)
            or self.is_due(self.options.eval_every)
        ):
            row = {"loss": 0.0} | self.logger.meter.take() | {"lr": self.optimizers.learning_rate}
            if not math.isfinite(row["loss"]):
                ruled_out = ", as when a target has probability 0" * math.isinf(row["loss"])
                self.diverged(f"the training loss is {row['loss']}{ruled_out}")
        self.logger.announce("on_step", row)

    def validate_and_save(self, validation: Validation | None) -> bool:
        """Each if it is due. Returns whether training is to stop."""
        step, stopping = self.progress.step, self.early_stopping
        if stopping.step != step and self.is_due(self.options.eval_every):
            with contextlib.suppress(Interrupted):  # It will still be due on resuming.
                self.validate(validation)
        stop = self.is_finished or self.world.total(self.interrupt.is_set()) > 0
        if stop or stopping.is_best(step) or self.is_due(self.options.save_every):
            self.save_checkpoint()
        return stop

    def validate(self, validation: Validation | None) -> None:
        self.check_weights()
        metrics = None
        if validation:
            self.world.broadcast(self.model.buffers())
            with (
                self.optimizers.evaluating(),
                self.logger.bar("validating", validation.size) as bar,
            ):
                metrics = validation.run(self.model, self.interruptible(bar), self.world)
            self.early_stopping.losses.append(loss := validation.criterion(self.model, metrics))
            if math.isnan(loss):
                self.diverged("the validation loss is nan")
        self.early_stopping.step = step = self.progress.step
        row = {"validation": metrics, "best": self.early_stopping.is_best(step)}
        self.logger.announce("on_evaluate", row)

    def save_checkpoint(self) -> None:
        self.check_weights()
        state = self.state_dict()
        if self.world.is_main:
            # In this order, resuming makes good a crash between the two, as it saves again.
            self.checkpointer.save_latest(self.model, state)
            if self.early_stopping.is_best(self.progress.step):
                with self.optimizers.evaluating():
                    self.checkpointer.save_best(self.model)
        self.world.barrier()  # If the others left now, torchrun would cut the save short.
        self.logger.announce("on_save")

    def finish(self) -> None:
        step, steps = self.progress.step, self.progress.steps
        if not self.is_finished:
            raise Interrupted(
                f"Stopped at step {step:,} of {steps:,}. {self.whereabouts}", self.model
            )
        self.logger.finish(self.options.patience if step < steps else None)
        if self.world.is_main:
            self.checkpointer.finish(self.model)
        self.world.broadcast(self.model.state_dict().values())
        self.model.zero_grad()
        self.model.eval()

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs beside the weights, from every process."""
        progress, world = self.progress, self.world
        shares = world.all_gather(map_state(Tensor.cpu, self.recurrent_state))
        shares = [share for share in shares if share is not None] or [None]
        return {
            "progress": (progress.step, progress.tokens, progress.seconds, len(progress.history)),
            "validation": (self.early_stopping.losses, self.early_stopping.step),
            "carried": map_state(lambda *rows: torch.cat(rows), *shares),
            "updater": {
                "optimizers": self.optimizers.state_dict(),
                "sums": self.logger.meter.totals(),
            },
            "remarks": self.logger.callback_meter.totals(),
            "random": world.all_gather(random_state(self.model.device)),
        }

    def load_state_dict(self, state: dict[str, Any], history: list[dict[str, Any]]) -> None:
        """Rows of the history that were logged after the checkpoint will be logged again."""
        progress, world, device = self.progress, self.world, self.model.device
        progress.step, progress.tokens, progress.seconds, rows = state["progress"]
        if progress.step > progress.steps:
            raise LmloomError(
                f"the run is at step {progress.step:,}, past the {progress.steps:,} asked for"
            )
        progress.history[:] = history[:rows]
        self.early_stopping.losses, self.early_stopping.step = state["validation"]
        self.optimizers.load_state_dict(state["updater"]["optimizers"])
        if world.is_main:
            self.logger.meter.sums = state["updater"]["sums"]
            self.logger.callback_meter.sums = state.get("remarks", {})
        if state["carried"] is not None:
            own = map_state(lambda rows: rows[world.shard(len(rows))].to(device), state["carried"])
            with inference(self.model):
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
        return self.early_stopping.step >= self.progress.steps or self.early_stopping.is_exhausted

    def interruptible(self, on_progress: OnProgress) -> OnProgress:
        def checked(done: int) -> None:
            if self.interrupt.is_set() and self.world.size == 1:  # Others would wait in vain.
                raise Interrupted
            on_progress(done)

        return checked

    def check_weights(self) -> None:
        for name, parameter in self.model.named_parameters():
            if not parameter.isfinite().all():
                self.diverged(f"{name} is no longer finite")

    def diverged(self, symptom: str) -> NoReturn:
        raise LmloomError(
            f"training diverged: by step {self.progress.step:,} {symptom}. "
            f"{self.whereabouts} Try again with a lower optimizer.lr or train.clip."
        )

    @property
    def whereabouts(self) -> str:
        main = self.world.is_main
        return (
            self.checkpointer.whereabouts() if main else "The first process keeps the checkpoints."
        )
