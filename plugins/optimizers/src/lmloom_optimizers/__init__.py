"""Optimizers and learning-rate schedules for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "optimizer", "adamw", "lmloom_optimizers.adamw:AdamW", "Adam with decoupled weight decay"
    )
    registry.add(
        "optimizer",
        "muon",
        "lmloom_optimizers.muon:Muon",
        "Orthogonalised momentum, and AdamW for the rest",
    )
    registry.add(
        "schedule",
        "linear",
        "lmloom_optimizers.schedules:Linear",
        "Warm up, hold, then decay in a straight line",
    )
    registry.add("schedule", "constant", "lmloom_optimizers.schedules:Constant", "No change")
