"""Data parallelism with a shard of the model in each process: how that model is made."""

import contextlib
import ctypes
import platform

import attrs
import torch

import lmloom
from lmloom_parallel.separable import InShards, NeedsWholeWeights, separable_layers

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's


@attrs.frozen
class FSDP(lmloom.Parallel):
    """Divides the weights, the gradients and the optimizer's state among the processes."""

    scatters = True
    copies = 1

    def build(self, launch: lmloom.Launch) -> lmloom.Replica:
        """New weights are made in shards if they can be. The main process scatters any others."""
        from lmloom_parallel.sharding import Shards  # torch's FSDP takes a second to import.

        _give_back_freed_memory()
        world, model, before = launch.world, None, torch.get_rng_state()
        if not launch.pretrained:
            with contextlib.suppress(NeedsWholeWeights), InShards(world):
                model = launch.new_model()
        scattered = model is None
        if model is None:
            launch.say("The first process builds the whole model on its CPU, and scatters it.")
            torch.set_rng_state(before)
            model = launch.new_model(hollow=not world.is_main)
        with torch.random.fork_rng(devices=[]):
            separate = world.all_gather(separable_layers(model) if world.is_main else [])[0]
        return Shards(model, world, launch.device, separate, scattered=scattered)


def _give_back_freed_memory() -> None:
    """Otherwise the holes that gathered layers leave in the heap add up to the model's size."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**23)
