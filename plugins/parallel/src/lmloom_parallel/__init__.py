"""Training on several processes for lmloom: DDP and FSDP."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "parallel",
        "ddp",
        "lmloom_parallel.ddp:DDP",
        "Each process holds the whole model",
        default=True,
    )
    registry.add(
        "parallel", "fsdp", "lmloom_parallel.fsdp:FSDP", "Each process holds a shard of each weight"
    )
