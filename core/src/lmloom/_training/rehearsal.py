"""How many steps fit in a budget. A few are taken to find out, and then undone."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from lmloom._interfaces.batch import Batch
from lmloom._interfaces.budget import Budget
from lmloom._interfaces.callback import Progress
from lmloom._model.network import Network, inference
from lmloom._runtime.devices import RNG_LOCK, seeded
from lmloom._runtime.shards import local
from lmloom._training.parallel import Parallel
from lmloom._training.trainer import Trainer

STEPS = 1000  # The rehearsal is part of a run of this length.

_TIMED_SHARE, _LONGEST = 0.03, 20  # of a time budget, and in seconds
_VALIDATION_SHARE = 0.03
_SAVED_A_SECOND = 1e8  # bytes of weights, which go to two files with their optimizer's state
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_WARM_UP = 2  # The first step is counted, and the second may be compiled.


@attrs.frozen
class Costs:
    """Of one step. To validate takes `validating` seconds for each target, and then `saving`."""

    tokens: float
    flops: float
    seconds: float
    validating: float
    saving: float

    def steps_in(
        self, budget: Budget, spent: float, held_out: int, read: float, every: int | None
    ) -> int:
        """`spent` seconds have gone by. Validation has `held_out` tokens, and a step has `read`."""
        if not budget.seconds:
            share = (
                budget.tokens / self.tokens if budget.tokens else (budget.flops or 0) / self.flops
            )
            return max(round(share), 1)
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


def rehearse(
    parallel: Parallel[Any], get_batch: Callable[[int], Batch], budget: Budget, *, even: bool
) -> Costs:
    """Only a time is timed. If the batches are not `even`, several stand for them all."""
    fewest = (_WARM_UP + 3 if budget.seconds else 1) if even else 8
    enough = min(_TIMED_SHARE * (budget.seconds or 0), _LONGEST)
    model, world = parallel.model, parallel.world
    trainer = Trainer(model, Progress(model=model, steps=STEPS), parallel=parallel)
    times: list[float] = []
    trainer.logger.callbacks = ()
    with RNG_LOCK, _undone(model):
        model.train()
        while len(times) < STEPS and world.any(
            len(times) < fewest or sum(times[_WARM_UP:]) < enough
        ):
            with _timed(model.device, times):
                trainer.take_step(get_batch if even else lambda step: get_batch(_scattered(step)))
        with parallel.usable():
            validating = _validating(model, get_batch(0)) if budget.seconds else 0.0
    steps, warm = len(times), times[_WARM_UP:] or times
    seconds = statistics.fmean(sorted(warm)[: max(len(warm) * 9 // 10, 1)])
    tokens, flops = trainer.progress.tokens / steps, (trainer.progress.flops or 0) / steps
    saving = sum(each.nbytes for each in model.parameters()) / _SAVED_A_SECOND
    costs = Costs(max(tokens, 1), max(flops, 1), seconds, validating, saving)
    own: Costs = world.all_gather(costs)[0]
    return own


def _scattered(step: int) -> int:
    """Any few of these are spread over the run, whose batches may grow, as in a curriculum."""
    return int((step + 0.5) * _GOLDEN_RATIO % 1 * STEPS)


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
    torch.get_device_module(device).synchronize()
    times.append(time.perf_counter() - start)


@contextlib.contextmanager
def _undone(model: Network) -> Iterator[None]:
    """All that training changes is in the weights, the buffers and the random numbers."""
    own = itertools.chain((weight.parameter for weight in model.weights()), model.buffers())
    changing = {local(tensor).data_ptr() for tensor in own}
    state = {k: v for k, v in model.state_dict().items() if local(v).data_ptr() in changing}
    saved = {name: local(tensor).to("cpu", copy=True) for name, tensor in state.items()}
    with seeded(0, model.device):
        yield
    state = model.state_dict()
    for name, tensor in saved.items():
        local(state[name]).copy_(tensor)
    model.load_state_dict(state)  # It copies nothing, but modules get to hear of their state.
    model.zero_grad()
