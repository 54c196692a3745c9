"""The training loop. Runs differ in their data and their objective, never in this."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import torch

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.order import Order
from lmloom._corpus.tokens import Tokens
from lmloom._devices import GENERATORS, random_state, set_random_state
from lmloom._display import Display
from lmloom._errors import Interrupted, LmloomError
from lmloom._interfaces.callback import Callback, Progress
from lmloom._interfaces.state import State, map_state, with_classes_of
from lmloom._network.network import inference
from lmloom._team import ALONE, Team
from lmloom._training.interrupts import deferred_signals
from lmloom._training.keeper import Keeper
from lmloom._training.meter import Meter, Throughput
from lmloom._training.update import Updater
from lmloom._training.validation import criterion, validate

LOG_EVERY = 10  # steps


@attrs.define(kw_only=True)
class Loop:
    progress: Progress
    order: Order
    updater: Updater
    validation: Tokens | ExampleSet | None
    keeper: Keeper
    callbacks: Sequence[Callback]
    display: Display
    throughput: Throughput
    team: Team = ALONE
    remarks: Meter = attrs.Factory(Meter)  # what callbacks have reported since the last row

    criteria: list[float] = attrs.Factory(list)  # of each validation so far
    validated: int = 0  # the step of the last one
    carried: State = None  # of this member's rows
    _clock: float = attrs.field(init=False, default=0.0)

    def run(self) -> None:
        """Train to the end, and leave the best weights in the model."""
        progress, options = self.progress, self.progress.model.spec.train
        self._clock = time.perf_counter()
        progress.model.train()
        self._announce("on_start")
        try:
            with deferred_signals() as stop:
                while True:
                    self._validate_if_due(stop)
                    over = self._finished() or self.team.count(stop.is_set()) > 0
                    if over or self._at_best() or self._due(options.save_every):
                        self._save()
                    if over:
                        break
                    self._step()
        finally:
            self._announce("on_end")
        if self.remarks.sums and self._finished():
            self._announce(None, {})
        if not self._finished():
            where = f"step {progress.step:,} of {progress.steps:,}. {self.keeper.whereabouts()}"
            raise Interrupted(f"Stopped at {where}", progress.model)
        if progress.step < progress.steps:
            self.display.say(f"Stopped early: train.patience = {options.patience} has run out")
        self.keeper.finish(progress.model)
        self.team.follow(progress.model.state_dict().values())
        progress.model.zero_grad()
        progress.model.eval()

    def _step(self) -> None:
        progress, updater, start = self.progress, self.updater, time.perf_counter()
        with GENERATORS, updater.meter.listening():
            tokens = self._update()
        progress.step, progress.tokens = progress.step + 1, progress.tokens + tokens
        row, every = None, progress.model.spec.train.eval_every
        if progress.step == 1 or self._due(LOG_EVERY) or self._due(every):
            row = {"loss": 0.0} | updater.meter.take() | {"lr": updater.groups[0]["lr"]}
            if not math.isfinite(row["loss"]):
                ruled_out = ", as when a target has probability 0" * math.isinf(row["loss"])
                self._diverged(f"the training loss is {row['loss']}{ruled_out}")
        self.throughput.tokens += tokens
        self.throughput.seconds += time.perf_counter() - start
        self._read_clock()
        self._announce("on_step", row)

    def _update(self) -> int:
        """Returns the number of targets that the team has trained on."""
        progress, model, updater = self.progress, self.progress.model, self.updater
        if model.spec.schedule:
            factor = model.spec.schedule.factor(progress.step, progress.steps, self.criteria)
            updater.scale_rates(factor)
        whole, tokens = self.order.batch(progress.step, self.carried), 0
        own = attrs.evolve(whole, carry=None).rows(self.team.rows(len(whole.ids), whole.group))
        batch = attrs.evolve(own, carry=whole.carry).to(model.device) if len(own.ids) else None
        for prepared in updater.prepared(batch, progress.step / progress.steps):
            updater.update(prepared)
            if prepared:  # To count on the host spares a GPU the wait.
                tokens += int((own if prepared is batch else prepared).scored_mask.sum())
        self.carried = whole.carry and whole.carry.after
        return self.team.count(tokens)

    def _validate_if_due(self, stop: threading.Event) -> None:
        model = self.progress.model
        if self.validated == self.progress.step or not self._due(model.spec.train.eval_every):
            return
        self._check_weights()
        try:
            figures = self._held_out(stop)
        except Interrupted:
            return  # It will still be due on resuming.
        if figures:
            self.criteria.append(criterion(model.spec, figures))
            if math.isnan(self.criteria[-1]):
                self._diverged("the validation loss is nan")
        self.validated = self.progress.step
        self._read_clock()
        self._announce("on_evaluate", {"validation": figures, "best": self._since_best() == 0})

    def _held_out(self, stop: threading.Event) -> dict[str, Any] | None:
        if self.validation is None:
            return None
        self.team.follow(self.progress.model.buffers())
        with (
            self.updater.evaluating(),
            self.display.bar("validating", len(self.validation)) as update,
        ):

            def tick(done: int) -> None:
                if stop.is_set() and self.team.size == 1:  # The others would wait in vain.
                    raise Interrupted
                update(done)

            return validate(self.progress.model, self.validation, tick, self.team)

    def _since_best(self) -> int:
        """Validations since the best. While every one is infinite, the newest counts as best."""
        lowest = min(self.criteria, default=math.inf)
        return 0 if lowest == math.inf else len(self.criteria) - 1 - self.criteria.index(lowest)

    def _at_best(self) -> bool:
        return self.validated == self.progress.step > 0 and self._since_best() == 0

    def _due(self, every: int | None) -> bool:
        step = self.progress.step
        return step == self.progress.steps or bool(step and every and step % every == 0)

    def _finished(self) -> bool:
        patience = self.progress.model.spec.train.patience
        return self.validated >= self.progress.steps or self._since_best() >= (patience or math.inf)

    def _save(self) -> None:
        self._check_weights()
        progress, team = self.progress, self.team
        carried = team.gathered(map_state(torch.Tensor.cpu, self.carried))
        shares = [share for share in carried if share is not None]
        state = {
            "progress": (progress.step, progress.tokens, progress.seconds, len(progress.history)),
            "validation": (self.criteria, self.validated),
            "carried": map_state(lambda *rows: torch.cat(rows), *shares or [None]),
            "updater": self.updater.state(),
            "remarks": self.remarks.totals(),
            "random": team.gathered(random_state(progress.model.device)),
        }
        # In this order, a crash between the two files is made good by resuming, which saves again.
        self.keeper.keep_latest(progress.model, state)
        if self._at_best():
            with self.updater.evaluating():
                self.keeper.keep_best(progress.model)
        team.count(0)  # If the others left now, torchrun would stop the leader in mid-save.
        self._announce("on_save")

    def restore(self, state: dict[str, Any], history: list[dict[str, Any]]) -> None:
        """Take up what `_save` kept. Rows that were logged after it will be logged again."""
        progress, device = self.progress, self.progress.model.device
        progress.step, progress.tokens, progress.seconds, rows = state["progress"]
        if progress.step > progress.steps:
            raise LmloomError(
                f"the run is at step {progress.step:,}, past the {progress.steps:,} asked for"
            )
        progress.history[:] = history[:rows]
        self.criteria, self.validated = state["validation"]
        rows = self.team.rows(self.order.rows)
        self.carried = map_state(lambda tensor: tensor[rows].to(device), state["carried"])
        if self.carried is not None:
            with inference(model := progress.model):
                _, sample = model.advance(torch.full((1, 1), model.tokenizer.bos, device=device))
            self.carried = with_classes_of(sample, self.carried)
        self.updater.restore(state["updater"])
        self.remarks.sums = state.get("remarks", {}) if self.team.leads else {}
        if self.team.rank < len(state["random"]):  # A new member keeps the numbers of its seed.
            set_random_state(state["random"][self.team.rank], device)

    def _check_weights(self) -> None:
        for name, parameter in self.progress.model.named_parameters():
            if not parameter.isfinite().all():
                self._diverged(f"{name} is no longer finite")

    def _diverged(self, symptom: str) -> NoReturn:
        raise LmloomError(
            f"training diverged: by step {self.progress.step:,} {symptom}. "
            f"{self.keeper.whereabouts()} Try again with a lower optimizer.lr or train.clip."
        )

    def _read_clock(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.progress.seconds += self._clock - before

    def _announce(self, event: str | None, figures: dict[str, Any] | None = None) -> None:
        """Callbacks see any new row of `figures`, and then what they have reported joins it."""
        progress = self.progress
        row = {"step": progress.step, "tokens": progress.tokens, "seconds": progress.seconds}
        if figures is not None:
            progress.history.append(row := row | figures)
        with self.remarks.listening():
            for callback in self.callbacks if event else ():
                getattr(callback, str(event))(progress)
        if figures is not None:
            for name, mean in self.remarks.take().items():
                row[f"callback_{name}" if name in row else name] = mean
            self.keeper.log(row)
