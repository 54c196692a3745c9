"""Optimizers and learning-rate schedules for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "optimizer", "adamw", "lmloom_optimizers.adaptive:AdamW", "Adam with decoupled weight decay"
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
    registry.add(
        "optimizer", "gd", "lmloom_optimizers.descent:GD", "Gradient descent on the full batch"
    )
    registry.add(
        "optimizer",
        "sgd",
        "lmloom_optimizers.descent:SGD",
        "Stochastic gradient descent with momentum",
    )
    registry.add(
        "optimizer",
        "rmsprop",
        "lmloom_optimizers.adaptive:RMSprop",
        "Steps scaled by the gradient's running size",
    )
    registry.add(
        "optimizer", "adam", "lmloom_optimizers.adaptive:Adam", "Momentum joined with RMSprop"
    )
    registry.add(
        "schedule", "cosine", "lmloom_optimizers.schedules:Cosine", "Warm up, then half a cosine"
    )
    registry.add(
        "schedule",
        "on-plateau",
        "lmloom_optimizers.schedules:OnPlateau",
        "Cut the rate when validation stalls",
    )
    for name, cls, summary in (
        ("init", "Init", "Draws every matrix by one scheme"),
        ("freeze", "Freeze", "Leaves the embedding and the lower layers untrained"),
        ("fast-linear", "FastLinear", "The processor's fastest products; every model has it"),
    ):
        registry.add("adapter", name, f"lmloom.defaults:{cls}", summary)
