"""Recurrent encoders for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "encoder", "rnn", "lmloom_recurrent.encoders:RNN", "An Elman network, tanh or ReLU"
    )
    registry.add("encoder", "gru", "lmloom_recurrent.encoders:GRU", "Gated recurrent units")
    registry.add("encoder", "lstm", "lmloom_recurrent.encoders:LSTM", "Long short-term memory")
