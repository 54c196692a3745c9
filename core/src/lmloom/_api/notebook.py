"""How a model looks in a notebook. Whatever a name holds, it stays text."""

import html
from collections.abc import Iterator, Mapping
from typing import Any

from lmloom._config.serialize import as_table
from lmloom._interfaces.spec import Spec

_PARTS = ("tokenizer", "encoder", "projection", "objective", "adapter", "regularizer", "optimizer")
_SIZES = ("width", "layers", "heads", "rank", "rate", "lr")


def model_card(spec: Spec, summary: Mapping[str, Any]) -> str:
    rows = "".join(
        f'<tr><th style="text-align: right">{html.escape(name)}</th>'
        f'<td style="text-align: left">{html.escape(text)}</td></tr>'
        for name, text in _rows(spec, summary)
    )
    return f"<table><caption>lmloom model</caption>{rows}</table>"


def _rows(spec: Spec, summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    parameters, trainable = summary["parameters"], summary["trainable"]
    yield "parameters", f"{parameters:,}" + f" ({trainable:,} trainable)" * (trainable < parameters)
    yield "vocabulary", f"{spec.tokenizer.size:,} tokens"
    yield "context", f"{spec.model.context:,} tokens"
    for kind in _PARTS:
        if parts := getattr(spec, kind):
            tables = map(as_table, parts if isinstance(parts, tuple) else [parts])
            yield kind, " + ".join(map(_briefly, tables))
    if summary["steps"]:
        yield "training", f"{summary['steps']:,} steps, {summary['tokens']:,} tokens"
    for name, value in (summary["validation"] or {}).items():
        if isinstance(value, float):
            yield f"validation {name.replace('_', ' ')}", f"{value:,.4f}"


def _briefly(part: Mapping[str, Any]) -> str:
    sizes = [f"{key} {part[key]:.4g}" for key in _SIZES if isinstance(part.get(key), int | float)]
    return str(part["type"]) + f" ({', '.join(sizes)})" * bool(sizes)
