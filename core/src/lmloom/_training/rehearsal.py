"""How many steps fit in a budget. A few are taken to find out, and then undone."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from lmloom._flops.counter import Counter, uncountable
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.budget import Budget
from lmloom._interfaces.callback import Progress
from lmloom._model.network import Network, inference
from lmloom._model.snapshot import Snapshot
from lmloom._runtime.devices import RNG_LOCK, seeded
from lmloom._runtime.shards import local
from lmloom._training.flops import FlopMeter, Sizes, Step
from lmloom._training.parallel import Parallel
from lmloom._training.trainer import Trainer

STEPS = 1000  # The rehearsal is part of a run of this length.

_TIMED_SHARE, _LONGEST = 0.03, 20  # of a time budget, and in seconds
_VALIDATION_SHARE = 0.03
_SAVED_A_SECOND = 1e8  # bytes of weights, which go to two files with their optimizer's state
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
WARM_UP = 2  # The first step is counted, and the second may be compiled.
_MOST_COUNTED, _LOOKED_AT, _MOST_ATTEMPTS = 10, 64, 8  # steps, batches, and lengths of the run


Batches = Callable[[int], Callable[[int], Batch]]
"""The batch of each step, in a run of so many."""


@attrs.frozen
class Costs:
    """Of a mean step. To validate takes `validating` seconds for each target, and then `saving`.

    `flops` is None if they cannot be counted. The parts have `declared` that share of them.
    """

    tokens: float
    flops: float | None
    declared: float
    seconds: float = 0.0
    validating: float = 0.0
    saving: float = 0.0

    def share_of(self, budget: Budget) -> float:
        """The steps that a budget of tokens or of FLOPs pays for."""
        if budget.tokens:
            return budget.tokens / max(self.tokens, 1)
        return (budget.flops or 0) / max(self.flops or 0, 1)

    def steps_in(
        self, budget: Budget, spent: float, held_out: int, read: float, every: int | None
    ) -> int:
        """`spent` seconds have gone by. Validation has `held_out` tokens, and a step has `read`."""
        if not budget.seconds:
            return max(round(self.share_of(budget)), 1)
        left, pause = budget.seconds - spent, held_out * self.validating + self.saving
        steps = left / self.seconds
        for _ in range(3):  # Validations and steps each depend on the other.
            interval = every or validation_interval(max(int(steps), 1), read, held_out)
            steps = (left - pause) / (self.seconds + pause / interval * (interval < steps))
        return max(int(steps), 1)


def validation_interval(steps: int, step_tokens: float, held_out: int) -> int:
    """Up to five times, or every 1,000 steps, as far as a small share of the arithmetic allows."""
    affordable = int(_VALIDATION_SHARE * steps * step_tokens / max(held_out / 3, 1))
    return math.ceil(steps / max(min(affordable, max(5, steps // 1000)), 1))


def rehearse(parallel: Parallel[Any], batches: Batches, budget: Budget, *, even: bool) -> Costs:
    """Steps are timed for a budget of time, and counted for any other."""
    with trying_out(parallel) as trainer:
        costs = (
            _timed_costs(trainer, batches(STEPS), budget.seconds, even=even)
            if budget.seconds
            else _counted_costs(trainer, batches, budget)
        )
    own: Costs = parallel.world.all_gather(costs)[0]
    return own


@contextlib.contextmanager
def trying_out(parallel: Parallel[Any]) -> Iterator[Trainer]:
    """A trainer whose steps are undone after the block, and which no callback hears of."""
    model = parallel.model
    trainer = Trainer(model, Progress(model=model, steps=STEPS), parallel=parallel)
    trainer.logger.callbacks = ()
    with RNG_LOCK, _undone(model):
        model.train()
        yield trainer


def _timed_costs(
    trainer: Trainer, get_batch: Callable[[int], Batch], budget: float, *, even: bool
) -> Costs:
    """If the batches are not `even`, more of them stand for the run."""
    model, progress, times = trainer.model, trainer.progress, list[float]()
    fewest, enough = WARM_UP + (3 if even else 6), min(_TIMED_SHARE * budget, _LONGEST)
    with _timed(model.device, times):
        counter = trainer.take_step(scattered(get_batch))
    flops, tokens, trainer.flops = progress.flops, progress.tokens, FlopMeter(total=None)
    while len(times) < STEPS and trainer.world.any(
        len(times) < fewest or sum(times[WARM_UP:]) < enough
    ):
        with _timed(model.device, times):
            trainer.take_step(scattered(get_batch))
    with trainer.parallel.usable():
        validating = _validating(model, get_batch(0))
    warm, mean_tokens = sorted(times[WARM_UP:]), progress.tokens / len(times)
    return Costs(
        tokens=mean_tokens,
        flops=flops and flops * mean_tokens / max(tokens, 1),
        declared=_declared(counter),
        seconds=statistics.fmean(warm[: len(warm) * 9 // 10]),
        validating=validating,
        saving=sum(each.nbytes for each in model.parameters()) / _SAVED_A_SECOND,
    )


def _counted_costs(trainer: Trainer, batches: Batches, budget: Budget) -> Costs:
    """A few steps give the prices. What the batches of the run hold may depend on its length."""
    meter, progress, samples, targets = trainer.flops, trainer.progress, list[Step](), 0.0

    def take(batch: Batch) -> Counter | None:
        nonlocal targets
        counter = trainer.take_step(lambda _: batch, count=True)
        if budget.flops and meter.unknown:
            raise uncountable(meter.unknown, ", or give a budget of tokens or of time")
        samples.extend(meter.prices.recent[-1:])
        targets += Sizes.of(batch).targets
        return counter

    get_batch = scattered(batches(STEPS))
    for step in range(_MOST_COUNTED):
        counter = take(get_batch(step))
        spent = progress.tokens / budget.tokens if budget.tokens else 0
        spent += (progress.flops or 0) / budget.flops if budget.flops else 0
        steady = step > WARM_UP and len({each.flops for each in samples[WARM_UP:]}) < 2
        if steady or spent > _TIMED_SHARE:
            break
    typical = samples[WARM_UP:] or samples[-1:]

    def costs_in(steps: int) -> Costs:
        get_batch, count, sizes = batches(steps), min(steps, _LOOKED_AT), []
        for index in range(count):
            sizes.append(Sizes.of(batch := get_batch((2 * index + 1) * steps // (2 * count))))
            if not (meter.unknown or meter.prices.covers(sizes[-1])):
                take(batch)
        mean = Sizes(*map(statistics.fmean, zip(*sizes, strict=True)))
        prices = (meter.prices.resized(step, mean) for step in typical)
        flops = None if meter.unknown else statistics.fmean(prices)
        return Costs(mean.targets * progress.tokens / max(targets, 1), flops, _declared(counter))

    steps = STEPS
    for attempt in range(_MOST_ATTEMPTS):
        costs = costs_in(steps)
        if abs((share := max(costs.share_of(budget), 1)) - steps) <= max(steps / 200, 1):
            break
        steps = round(math.sqrt(share * steps) if attempt else share)
    return costs


def _declared(counter: Counter | None) -> float:
    return counter.declared / max(counter.total, 1) if counter else 0


def scattered(get_batch: Callable[[int], Batch]) -> Callable[[int], Batch]:
    """Any few of these are spread over the run, whose batches may grow, as in a curriculum."""
    return lambda step: get_batch(int((step + 0.5) * _GOLDEN_RATIO % 1 * STEPS))


def _validating(model: Network, batch: Batch) -> float:
    batch = attrs.evolve(batch, carry=None).rows(slice(model.spec.train.batch_size))
    times: list[float] = []
    with inference(model), _timed(model.device, times):
        batch = batch.to(model.device)
        model.logits(batch.pick(model.encode(batch))[:256])
    return times[0] / max(int(batch.scored_mask.sum()), 1)


@contextlib.contextmanager
def _timed(device: torch.device, times: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*[device] * (device.type == "cuda"))
    times.append(time.perf_counter() - start)


@contextlib.contextmanager
def _undone(model: Network) -> Iterator[None]:
    """Training changes the weights, whatever else modules hold, and the random numbers."""
    snapshot = Snapshot(model)
    changing = {local(weight.parameter).data_ptr() for weight in model.weights()}
    state = {k: v for k, v in model.state_dict().items() if local(v).data_ptr() in changing}
    saved = {name: local(tensor).to("cpu", copy=True) for name, tensor in state.items()}
    with seeded(0, model.device):
        yield
    snapshot.restore()
    state = model.state_dict()
    for name, tensor in saved.items():
        local(state[name]).copy_(tensor)
    model.load_state_dict(state)  # It copies nothing, but modules get to hear of their state.
    model.zero_grad()
