"""A run whose model is sharded: how that model is made, and how it is whole again at the end."""

import contextlib
from collections.abc import Callable, Mapping

import torch

from lmloom._api.loading import blank_model
from lmloom._api.model import Model
from lmloom._api.run_folder import BEST, MANIFEST, RunFolder
from lmloom._config.dependencies import fingerprints_of, pinned
from lmloom._config.resolve import RawSpec
from lmloom._config.spec import Spec
from lmloom._errors import LmloomError
from lmloom._model.separable import InShards, NeedsWholeWeights, separable_layers
from lmloom._model.weights import fill_weights, hollow
from lmloom._runtime.allocator import keep_freed_blocks
from lmloom._runtime.console import Console
from lmloom._runtime.devices import seeded
from lmloom._runtime.distributed import World
from lmloom._runtime.shards import whole
from lmloom._training.parallel import Parallel


def opening_once(raw: RawSpec, world: World) -> contextlib.AbstractContextManager[None]:
    """The main process alone keeps the weights of the models that a spec names."""
    train = raw.given.get("train")
    shards = isinstance(train, Mapping) and train.get("parallel") == "fsdp"
    return hollow() if shards and not world.is_main else contextlib.nullcontext()


def as_main_sees(spec: Spec, world: World) -> Spec:
    """With the fingerprints of those models."""
    theirs = world.all_gather(fingerprints_of(spec))[0]
    return pinned(spec, lambda key, _: theirs.get(key))


def sharded_model(
    new: Callable[[], Model], world: World, device: torch.device, console: Console, *, fresh: bool
) -> Parallel[Model]:
    """A `fresh` one is made in shards if it can be. Any other is scattered by the main process."""
    from lmloom._training.sharding import FullyShard  # FSDP takes a second to import.

    keep_freed_blocks(1)  # The holes that gathered layers leave would add up to the model's size.
    model, before = None, torch.get_rng_state()
    if fresh:
        with contextlib.suppress(NeedsWholeWeights), InShards(world):
            model = new()
    scattered = model is None
    if model is None:
        console.say("The first process builds the whole model on its CPU, and scatters it.")
        torch.set_rng_state(before)
        with contextlib.nullcontext() if world.is_main else hollow():
            model = new()
    with seeded(0, torch.device("cpu")):
        separate = world.all_gather(separable_layers(model) if world.is_main else [])[0]
    return FullyShard(model, world, device, separate, scattered=scattered)


def refuse_unless_shared(run: RunFolder, world: World) -> None:
    """Every process will open the finished model there, once the main one has begun the run."""
    world.barrier()
    if world.any(not run.has(MANIFEST)):
        raise LmloomError(f'with train.parallel = "fsdp", every node has to see {run.path}')


def reassembled(sharded: Model, run: RunFolder | None) -> Model:
    """An ordinary model on the CPU. That of a folder takes no memory until it is used."""
    model = blank_model(sharded.spec, sharded._fingerprints)
    if run:
        run.checkpoint(BEST).map_into(model)
    else:
        shards = sharded.state_dict()
        fill_weights(model, lambda name: whole(shards[name]), "the shards")
    model.history = sharded.history
    return model.eval()
