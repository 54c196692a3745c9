"""Decoders for lmloom: greedy, sampling and beam search."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("decoder", "greedy", "lmloom_decoding.greedy:Greedy", "Always the likeliest token")
    registry.add(
        "decoder",
        "sampling",
        "lmloom_decoding.sampling:Sampling",
        "Sampling with temperature, top-k and top-p",
        default=True,
    )
    registry.add(
        "decoder", "beam", "lmloom_decoding.beam:Beam", "Beam search with a length penalty"
    )
