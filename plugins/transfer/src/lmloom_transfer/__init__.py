"""Tagging, classification and translation with lmloom models."""

import lmloom

_PARTS = [
    ("head", "labels", "heads:Labels", "A label for a text or a pair"),
    ("head", "tags", "heads:Tags", "A tag for each word"),
    ("objective", "classification", "heads:Classification", "A label for a text or a pair"),
    ("objective", "tagging", "heads:Tagging", "A tag for each word"),
    ("task", "classification", "classification:Classification", "Labels, accuracy and macro F1"),
    ("task", "tagging", "tagging:Tagging", "Entities and their F1, or plain tags"),
    ("task", "translation", "translation:Translation", "Text by beam search, BLEU and chrF"),
    ("command", "predict", "commands:Predict", "Label, tag or translate texts"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_transfer.{place}", summary)
    summary = "The answers and figures that a head gives itself"
    registry.add("task", "outputs", "lmloom_transfer.classification:Outputs", summary, default=True)
