"""Recurrent encoders for lmloom."""

import lmloom

_PARTS = [
    ("encoder", "rnn", "encoders:RNN", "An Elman network, tanh or ReLU"),
    ("encoder", "gru", "encoders:GRU", "Gated recurrent units"),
    ("encoder", "lstm", "encoders:LSTM", "Long short-term memory"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_recurrent.{place}", summary)
