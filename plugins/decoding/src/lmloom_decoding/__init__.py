"""Decoders for lmloom: greedy, sampling and beam search, and processors for any of them."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("decoder", "greedy", "lmloom_decoding.greedy:Greedy", "Always the likeliest token")
    registry.add(
        "decoder",
        "sampling",
        "lmloom_decoding.sampling:Sampling",
        "Sampling with temperature, top-k, top-p and min-p",
        default=True,
    )
    registry.add(
        "decoder", "beam", "lmloom_decoding.beam:Beam", "Beam search with a length penalty"
    )
    registry.add(
        "processor",
        "repetition-penalty",
        "lmloom_decoding.processors:RepetitionPenalty",
        "Makes the tokens so far less likely",
    )
    registry.add(
        "processor", "min-p", "lmloom_decoding.processors:MinP", "Rules out the far less likely"
    )
