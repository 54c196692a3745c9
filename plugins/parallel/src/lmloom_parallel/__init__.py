"""Training on several processes for lmloom: DDP and FSDP."""

import lmloom

_PARTS = [
    ("parallel", "ddp", "ddp:DDP", "Each process holds the whole model"),
    ("parallel", "fsdp", "fsdp:FSDP", "Each process holds a shard of each weight"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_parallel.{place}", summary, default=name == "ddp")
