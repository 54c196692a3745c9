"""How much of each split is read, for `check` and for the start of a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmloom._config.spec import Spec
from lmloom._data.corpus import RunningText
from lmloom._data.datasets import ExampleDataset
from lmloom._data.lengths import document_spans
from lmloom._data.tokens import Tokens
from lmloom._errors import counted

_NOUNS = {"records": "record", "turns": "turn", "tokens": "token", "targets": "target"}


def counts_of(data: RunningText | ExampleDataset, spec: Spec, split: str) -> dict[str, int]:
    """Its `records`, `turns`, `tokens` and `targets`, and how many were dropped or cut."""
    if isinstance(data, ExampleDataset):
        turns = data.records.totals["turns"]
        return {
            "records": len(data.examples),
            **({"turns": turns} if turns else {}),
            "tokens": data.records.totals["tokens"],
            "targets": data.tokens,
            **data.lost,
        }
    each = [_of_text(text, spec, split) for text in _sources(data)]
    names = dict.fromkeys(name for own in each for name in own)
    return {name: sum(own.get(name, 0) for own in each) for name in names}


def _sources(text: RunningText) -> list[Tokens]:
    return [text] if isinstance(text, Tokens) else [*text.values()]


def _of_text(text: Tokens, spec: Spec, split: str) -> dict[str, int]:
    """Held-out documents are scored whole, unless they are prompts."""
    assert spec.data
    if spec.data.stream or not (split == "train" or spec.objective.answer_tokens):
        return {"records": max(text.totals["documents"], 1), "tokens": len(text)}
    owners, starts, stops, lost = document_spans(text, spec)
    return {"records": len(np.unique(owners)), "tokens": int((stops - starts).sum()), **lost}


def counts_in_words(split: str, counts: Mapping[str, Any]) -> str:
    sizes = ", ".join(counted(counts[key], noun) for key, noun in _NOUNS.items() if key in counts)
    fates = [
        f"{counts[key]:,} {fate}"
        for fate in ("dropped", "cut")
        if (key := f"{fate}_examples") in counts
    ]
    return f"data.{split}: {sizes}." + f" Too long: {' and '.join(fates)}." * bool(fates)
