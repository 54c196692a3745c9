"""How many steps fit in a budget. A few are taken to find out, and then undone."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator

import attrs
import torch

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.callback import FlopMeter, Progress
from lmloom._interfaces.network import Network
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.preset import Budget
from lmloom._model.network import inference
from lmloom._model.snapshot import Snapshot
from lmloom._runtime.devices import RNG_LOCK, seeded, synchronize
from lmloom._training.step import Step

STEPS = 1000  # The rehearsal is part of a run of this length.

_TIMED_SHARE, _LONGEST = 0.03, 20  # of a time budget, and in seconds
_VALIDATION_SHARE = 0.03
_SAVED_A_SECOND = 1e8  # bytes of weights, which go to two files with their optimizer's state
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_WARM_UP = 2  # The first step is counted, and the second may be compiled.
_MOST_COUNTED, _LOOKED_AT, _MOST_ATTEMPTS = 10, 64, 8  # steps, batches, and lengths of the run
_MOST_LOOKED_AT, _ACCURACY = 1024, 0.005  # batches, if they differ, and of their mean
_FEWEST_SAMPLED, _MOST_SAMPLED = 4, 32  # steps, if their work may depend on how far the run is


Batches = Callable[[int], Callable[[int], Batch]]
"""The batch of each step, in a run of so many."""


@attrs.frozen
class Costs:
    """What a mean step takes. Validation takes `validating` seconds a target, and then `saving`.

    `flops` is None if they cannot be counted. The parts have `declared` that share of them.
    `spread` is the standard deviation of what the steps spend, over its mean.
    """

    tokens: float
    flops: float | None
    declared: float
    seconds: float = 0.0
    validating: float = 0.0
    saving: float = 0.0
    spread: float = 0.0

    def share_of(self, budget: Budget) -> float:
        """The steps that a budget of tokens or of FLOPs pays for."""
        if budget.tokens:
            return budget.tokens / max(self.tokens, 1)
        return (budget.flops or 0) / max(self.flops or 0, 1)

    def steps_in(
        self, budget: Budget, spent: float, held_out: int, read: float, every: int | None
    ) -> int:
        """The steps that a budget pays for, once `spent` seconds have gone by.

        Validation has `held_out` tokens and comes `every` so many steps, and a step has `read`.
        """
        if not budget.seconds:
            return max(round(self.share_of(budget)), 1)
        left, pause = budget.seconds - spent, held_out * self.validating + self.saving
        steps = left / self.seconds
        for _ in range(3):  # Validations and steps each depend on the other.
            interval = every or validation_interval(max(int(steps), 1), read, held_out)
            pausing = pause / interval if interval < steps else 0
            steps = (left - pause) / (self.seconds + pausing)
        return max(int(steps), 1)


def validation_interval(steps: int, step_tokens: float, held_out: int) -> int:
    """Up to five times, or every 1,000 steps, as far as a small share of the arithmetic allows."""
    affordable = int(_VALIDATION_SHARE * steps * step_tokens / max(held_out / 3, 1))
    return math.ceil(steps / max(min(affordable, max(5, steps // 1000)), 1))


def rehearse(replica: Replica, batches: Batches, budget: Budget, *, even: bool) -> Costs:
    """Time a few steps for a budget of time, and count them for any other."""
    with trying_out(replica) as step:
        if budget.seconds:
            costs = _timed_costs(step, batches(STEPS), budget.seconds, even=even)
        else:
            costs = _counted_costs(step, batches, budget)
    return replica.world.all_gather(costs)[0]


@contextlib.contextmanager
def trying_out(replica: Replica) -> Iterator[Step]:
    """A `Step` whose work is undone after the block: on weights, modules and random numbers."""
    model = replica.model
    step = Step(replica, Progress(model=model, steps=STEPS))
    step.done = _scattered_share  # What a part costs may change over the run.
    with RNG_LOCK:
        snapshot = Snapshot(model)
        trained = {replica.local(weight.parameter).data_ptr() for weight in model.weights()}
        own = {name: replica.local(tensor) for name, tensor in model.state_dict().items()}
        saved = {k: v.to("cpu", copy=True) for k, v in own.items() if v.data_ptr() in trained}
        with seeded(0, model.device):
            model.train()
            yield step
        snapshot.restore()
        state = model.state_dict()
        for name, tensor in saved.items():
            replica.local(state[name]).copy_(tensor)
        model.load_state_dict(state)  # It copies nothing, but modules get to hear of their state.
        model.zero_grad()


def _timed_costs(
    step: Step, get_batch: Callable[[int], Batch], budget: float, *, even: bool
) -> Costs:
    """Time steps for a small share of the budget. If the batches are not `even`, it takes more."""
    model, progress, times = step.model, step.progress, list[float]()
    fewest, enough = _WARM_UP + (3 if even else 6), min(_TIMED_SHARE * budget, _LONGEST)

    def take() -> None:
        with _timed(model.device, times):
            step.take(scattered(get_batch)(progress.step))

    take()
    flops, tokens, declared = progress.flops, progress.tokens, step.flops.declared
    step.flops = FlopMeter()  # Counting would slow the other steps.
    while len(times) < STEPS and step.world.any(
        len(times) < fewest or sum(times[_WARM_UP:]) < enough
    ):
        take()
    with step.replica.usable():
        validating = _validating(model, get_batch(0))
    warm, mean_tokens = sorted(times[_WARM_UP:]), progress.tokens / len(times)
    return Costs(
        tokens=mean_tokens,
        flops=flops and flops * mean_tokens / max(tokens, 1),
        declared=declared,
        seconds=statistics.fmean(warm[: len(warm) * 9 // 10]),
        validating=validating,
        saving=sum(weight.nbytes for weight in model.parameters()) / _SAVED_A_SECOND,
    )


def _counted_costs(step: Step, batches: Batches, budget: Budget) -> Costs:
    """Count a few steps, and price batches from all over the run by them."""
    meter, progress = step.flops, step.progress
    targets, flops_by_step = 0, list[float]()

    def take(batch: Batch) -> None:
        nonlocal targets
        before = progress.flops or 0
        step.take(batch, count=True)
        _refuse_if_uncounted(step, budget)
        flops_by_step.append(0 if progress.flops is None else progress.flops - before)
        targets += int(batch.scored_mask.sum())

    get_batch = scattered(batches(STEPS))
    for number in range(_MOST_COUNTED):
        take(get_batch(number))
        spent = progress.tokens / budget.tokens if budget.tokens else 0
        spent += (progress.flops or 0) / budget.flops if budget.flops else 0
        steady = number > _WARM_UP and len(set(flops_by_step[_WARM_UP:])) == 1
        if steady or spent > _TIMED_SHARE:
            break

    def costs_in(steps: int, looked_at: int) -> Costs:
        scored, prices = [], []
        for batch in map(batches(steps), _midpoints(steps, looked_at)):
            price = meter.price(passes := step.passes(batch))
            if price is None and meter.total is not None:
                take(batch)
                price = meter.price(passes)
            scored.append(int(batch.scored_mask.sum()))
            prices.append(price or 0)
        tokens = statistics.fmean(scored) * progress.tokens / max(targets, 1)
        flops = None if meter.total is None else statistics.fmean(prices)
        spent = prices if budget.flops else scored
        spread = statistics.pstdev(spent) / max(statistics.fmean(spent), 1)
        return Costs(tokens, flops, meter.declared, spread=spread)

    def is_right(steps: int, share: float) -> bool:
        return abs(share - steps) <= max(_ACCURACY * steps, 1)

    steps = STEPS  # What the batches hold may depend on the length of the run.
    for attempt in range(_MOST_ATTEMPTS):
        costs = costs_in(steps, _LOOKED_AT)
        if is_right(steps, share := max(costs.share_of(budget), 1)):
            break
        steps = round(math.sqrt(share * steps) if attempt else share)
    needed = min(round((costs.spread / _ACCURACY) ** 2), _MOST_LOOKED_AT)
    for _ in range(2 if min(needed, steps) > _LOOKED_AT else 0):  # Uneven ones need a closer look.
        costs = costs_in(steps, needed)
        if is_right(steps, share := max(costs.share_of(budget), 1)):
            break
        steps = round(share)
    if not step.knows_done:
        return costs
    costs = _corrected(costs, step, batches(steps), steps, progress.tokens / max(targets, 1))
    _refuse_if_uncounted(step, budget)
    return costs


def _refuse_if_uncounted(step: Step, budget: Budget) -> None:
    if budget.flops and step.progress.flops is None:
        raise LmloomError(f"{step.flops.problem}, or give a budget of tokens or of time.")


def _corrected(
    costs: Costs, step: Step, get_batch: Callable[[int], Batch], steps: int, trained_share: float
) -> Costs:
    """Take steps from all over a run, each at its own `done`, and correct the `costs` by them.

    The costs assume that a step trains on `trained_share` of its batch's targets.
    """
    meter, progress = step.flops, step.progress
    count = min(max(steps // 10, _FEWEST_SAMPLED), _MOST_SAMPLED)
    numbers = _midpoints(steps, count)
    batches = [get_batch(number) for number in numbers]
    expected_tokens = trained_share * sum(int(batch.scored_mask.sum()) for batch in batches)
    expected_flops = sum(meter.price(step.passes(batch)) or costs.flops or 0 for batch in batches)

    first, tokens, flops = progress.step, progress.tokens, progress.flops or 0
    step.done = lambda now: numbers[min(now - first, len(numbers) - 1)] / steps
    for batch in batches:
        step.take(batch, count=True)

    def corrected(mean: float, spent: float, expected: float) -> float:
        return mean * spent / expected if expected else spent / len(batches)

    return Costs(
        corrected(costs.tokens, progress.tokens - tokens, expected_tokens),
        progress.flops and corrected(costs.flops or 0, progress.flops - flops, expected_flops),
        meter.declared,
    )


def _midpoints(steps: int, most: int) -> list[int]:
    """The middle step of each of so many equal stretches of a run."""
    count = min(steps, most)
    return [(2 * index + 1) * steps // (2 * count) for index in range(count)]


def scattered(get_batch: Callable[[int], Batch]) -> Callable[[int], Batch]:
    """The batches in an order whose first few span the run, as a curriculum's may grow."""
    return lambda step: get_batch(int(_scattered_share(step) * STEPS))


def _scattered_share(step: int) -> float:
    return (step + 0.5) * _GOLDEN_RATIO % 1


def _validating(model: Network, batch: Batch) -> float:
    """The seconds that validation takes for each target."""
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
    synchronize(device)
    times.append(time.perf_counter() - start)
