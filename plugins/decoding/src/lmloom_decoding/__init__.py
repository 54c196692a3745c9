"""Decoders for lmloom: greedy, sampling and beam search, processors and drafters."""

import lmloom

_PARTS = [
    ("decoder", "greedy", "Greedy", "Always the likeliest token"),
    ("decoder", "sampling", "Sampling", "Sampling with temperature, top-k, top-p and min-p"),
    ("decoder", "beam", "Beam", "Beam search with a length penalty"),
    ("processor", "repetition-penalty", "RepetitionPenalty", "Makes the tokens so far less likely"),
    ("processor", "min-p", "MinP", "Rules out the far less likely"),
]
_CONSTRAINTS = [
    ("json-schema", "JsonSchema", "Allows only JSON that fits a schema"),
    ("json-cases", "JsonCases", "Allows a label, and then JSON that fits its schema"),
    ("regex", "Regex", "Allows only text that fits a regular expression"),
]

_DRAFTERS = [
    ("lookup", "Lookup", "Copies what followed the same tokens earlier in the text"),
    ("model", "SmallerModel", "The likeliest tokens of a smaller model"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, cls, summary in _PARTS:
        target = f"lmloom_decoding.decoders:{cls}"
        registry.add(kind, name, target, summary, default=name == "sampling")
    for name, cls, summary in _CONSTRAINTS:
        registry.add("processor", name, f"lmloom_decoding.constraints:{cls}", summary)
    for name, cls, summary in _DRAFTERS:
        target = f"lmloom_decoding.drafters:{cls}"
        registry.add("drafter", name, target, summary, default=name == "model")
