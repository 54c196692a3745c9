"""Recurrent encoders for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "encoder",
        "lstm",
        "lmloom_recurrent.lstm:LSTM",
        "Long short-term memory, with truncated BPTT",
    )
