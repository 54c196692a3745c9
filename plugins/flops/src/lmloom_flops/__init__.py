"""Counts the FLOPs of training for lmloom, operator by operator."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "flop_meter",
        "operators",
        "lmloom_flops.meter:OperatorMeter",
        "Counts torch's operators in a sample of the steps",
    )
