"""The model of a run, ready for its first step, and the steps that its budget pays for."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.building import new_model, refuse_if_too_large
from lmloom._api.model import Model
from lmloom._api.setting_up import TrainingData, set_up_with
from lmloom._config.budgets import on_machine
from lmloom._config.dependencies import fingerprints_of, pinned
from lmloom._config.resolve import RawSpec
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.corpus import Corpus
from lmloom._interfaces.network import Network
from lmloom._interfaces.parallel import Launch, Parallel, Replica
from lmloom._interfaces.preset import Budget
from lmloom._interfaces.spec import Spec
from lmloom._model import weights
from lmloom._model.memory import refuse_if_batch_too_large
from lmloom._model.narrow import narrow, usable
from lmloom._model.network import inference
from lmloom._model.snapshot import BeforePass, with_noise_for_zeros
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK
from lmloom._runtime.distributed import World
from lmloom._toml.origins import Layer, Origins
from lmloom._training import rehearsal
from lmloom._training.acceleration import training_passes
from lmloom._training.checkpoints import Checkpoint

_PROBE = 16  # tokens, at most, of the row that shows whether documents mix


def opening_models(raw: RawSpec, world: World) -> contextlib.AbstractContextManager[None]:
    """A block in which to resolve a spec, with no weights that another process is going to send."""
    train = raw.given.get("train")
    named = {Parallel.kind: train.get("parallel")} if isinstance(train, Mapping) else {}
    part = RawSpec(Origins([Layer("train", named)])).class_at(Parallel.kind)
    is_sent = getattr(part, "scatters", False) and not world.is_main
    return weights.hollow() if is_sent else contextlib.nullcontext()


def as_main_sees(spec: Spec, world: World) -> Spec:
    """The spec with the main process's fingerprints of the models that it names."""
    theirs = world.all_gather(fingerprints_of(spec))[0]
    return pinned(spec, lambda key, _: theirs.get(key))


def ready_model(
    spec: Spec,
    corpus: Corpus,
    base: Model | None,
    data: TrainingData,
    world: World,
    device: torch.device,
    console: Console,
    adapted: Checkpoint | None = None,
) -> tuple[Model, Replica]:
    """Make the model and set it up. Its objective may use the frozen weights in `adapted`."""
    counts = data.train.frequencies

    def new(*, hollow: bool = False) -> Model:
        with weights.hollow() if hollow else contextlib.nullcontext():
            return new_model(spec, corpus, base, counts)

    parallel = _parallel_part(spec) if world.size > 1 else None
    refuse_if_too_large(spec, (parallel or Parallel).copies)
    refuse_if_batch_too_large(spec, data.rows, data.step_tokens / data.rows, processes=world.size)
    launch = Launch(
        world=world, device=device, new_model=new, pretrained=base is not None, say=console.say
    )
    with RNG_LOCK:
        replica = parallel.build(launch) if parallel else Replica(new().to(device))
    model = replica.model
    assert isinstance(model, Model)
    if adapted:
        adapted.fill(model, spread=replica.spread)
    with replica.usable():
        if spec.data and spec.data.pack:
            _refuse_if_documents_mix(replica)
        set_up_with(data, model, console)
    return model, replica


def _parallel_part(spec: Spec) -> Parallel:
    if spec.train.parallel:
        return spec.train.parallel
    if not catalog().matches(Parallel.kind, DEFAULT):
        raise LmloomError(
            "to train on several processes, install lmloom-parallel or name a train.parallel"
        )
    part = catalog().find(Parallel.kind, DEFAULT).load()()
    assert isinstance(part, Parallel)
    return part


def _refuse_if_documents_mix(replica: Replica) -> None:
    """An encoder answers for itself, but not for a regularizer or an embedding that mixes time."""
    model = replica.model
    length = min(model.spec.model.context, _PROBE)
    ids, other = torch.randint(model.tokenizer.size, (2, 1, length), generator=torch.Generator())
    second = torch.arange(length)[None] >= length // 2
    documents = second.long().to(model.device)

    def outputs(ids: Tensor) -> Tensor:
        with RNG_LOCK, inference(model):
            untouched = BeforePass(model.device, model)
            hidden = model.advance(ids.to(model.device), None, Layout(documents=documents))[0]
            untouched.restore()
        return hidden.cpu()

    with with_noise_for_zeros(replica.local(weight.parameter) for weight in model.weights()):
        before = outputs(ids)
        for same in (second, ~second):
            after = outputs(ids.where(same, other))
            if (after - before)[same].norm() > 1e-4 * before[same].norm():
                raise LmloomError(
                    "data.pack: in this model the documents of a row see each other, as a part "
                    "mixes positions and ignores layout.documents. Set data.pack = false."
                )


def hold_frozen(model: Network) -> None:
    """Hold the frozen matrices at the width that `train.weights` asks for."""
    narrow(model, usable(model.spec.train.weights, model.device), frozen_only=True)


def fit_to_budget(
    replica: Replica, data: TrainingData, started: float, stack: contextlib.ExitStack
) -> dict[str, Any]:
    """Set the steps in the model's spec, and return the plan. Its passes go on the `stack`.

    Any length that the spec has by now is the preset's, and is a limit.
    """
    model, world = replica.model, replica.world
    spec, options = model.spec, model.spec.train
    budget = on_machine(Budget.parse(options.budget or ""), model.device, world.size)
    size = sum(w.parameter.numel() for w in model.weights() if w.role != "embedding")
    flops = budget.flops or (budget.seconds or 0) * budget.rate / 3
    about = (budget.tokens or flops / 6 / max(size, 1)) / data.step_tokens
    stack.enter_context(training_passes(replica, int(about)))
    costs = rehearsal.rehearse(replica, data.batches, budget, even=data.train.stream)
    spent = world.all_gather(time.perf_counter() - started)[0]
    affordable = costs.steps_in(budget, spent, data.held_out, data.step_tokens, options.eval_every)
    steps = min(affordable, data.steps(options)) if options.steps or options.epochs else affordable
    model.spec = attrs.evolve(spec, train=attrs.evolve(options, steps=steps, epochs=None))
    return {
        "budget": options.budget,
        "steps": steps,
        "tokens": round(steps * costs.tokens),
        "flops": costs.flops and steps * costs.flops,
        "declared_flops": steps * (costs.flops or 0) * costs.declared,
        "epochs": steps * data.rows / data.train.items,
        "limited_by_data": steps < affordable,
    }
