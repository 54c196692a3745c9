"""A model's options by their dotted keys, in the one spelling in which they can be compared.

A part's name is its `type`. A tuple has the values of successive layers, and repeats over them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import lmloom

Options = dict[str, Any]

WIDTH, LAYERS, HEADS = "encoder.width", "encoder.layers", "encoder.heads"
CONTEXT, TIE, SEGMENTS = "model.context", "model.tie", "encoder.segments"
INNER, ACTIVATION = "encoder.feed_forward.expansion", "encoder.feed_forward.activation"
KV_HEADS, HEAD_WIDTH = "encoder.attention.kv_heads", "encoder.attention.head_width"
WINDOW, SCALE = "encoder.attention.window", "encoder.attention.scale"
POSITIONS, ROTARY_BASE = "encoder.positions", "encoder.positions.base"

_BY_LAYER = (POSITIONS, "encoder.attention", "encoder.feed_forward")
_PARTS = (
    "encoder",
    "projection",
    "model.embedding",
    "encoder.norm",
    "encoder.residual",
    *_BY_LAYER,
)


def by_layer(options: Options) -> list[Options]:
    return [
        {k: v[layer % len(v)] if isinstance(v, tuple) else v for k, v in options.items()}
        for layer in range(options[LAYERS])
    ]


def joined(layers: Sequence[Options]) -> Options:
    """The inverse of `by_layer`."""
    keys = dict.fromkeys(key for layer in layers for key in layer)
    periods = {key: period_of([layer.get(key) for layer in layers]) for key in keys}
    return {key: values if values[1:] else values[0] for key, values in periods.items()}


def period_of(values: list[Any]) -> tuple[Any, ...]:
    """The shortest start of `values` that gives them all when it is repeated."""
    length = next(n for n in range(1, len(values) + 1) if values[n:] == values[:-n])
    return tuple(values[:length])


def explicit(layer: Options) -> Options:
    """With numbers for the sizes of attention that follow from others."""
    layer = layer | {KV_HEADS: layer.get(KV_HEADS) or layer[HEADS]}
    layer[HEAD_WIDTH] = layer.get(HEAD_WIDTH) or max(layer[WIDTH] // layer[HEADS], 1)
    return layer | {SCALE: layer.get(SCALE) or layer[HEAD_WIDTH] ** -0.5}


def plain(layer: Options) -> Options:
    """With None for the sizes of attention that follow from others."""
    layer = dict(layer)
    for key in (SCALE, HEAD_WIDTH, KV_HEADS):
        if layer.get(key) and math.isclose(layer[key], explicit(layer | {key: None})[key]):
            layer[key] = None
    if layer.get(INNER):
        layer[INNER] = max(round(layer[INNER] * layer[WIDTH]), 1) / layer[WIDTH]
    return layer


def complete(options: Options) -> Options:
    """With the defaults of its parts, so that whatever has no place in a config shows."""
    layers = by_layer(options)
    for key in _PARTS:
        for name in dict.fromkeys(filter(None, (layer.get(f"{key}.type") for layer in layers))):
            described = lmloom.describe(key.rpartition(".")[2], name)["options"]
            defaults = {f"{key}.{option['name']}": option["default"] for option in described}
            for layer in layers:
                if layer.get(f"{key}.type") == name:
                    layer |= {k: v for k, v in defaults.items() if layer.get(k) is None}
    for layer in layers:
        if layer.get(f"{POSITIONS}.fraction") and not layer.get(ROTARY_BASE):
            layer[ROTARY_BASE] = 10_000.0
    return joined([plain({k: v for k, v in layer.items() if k not in _PARTS}) for layer in layers])


def of_spec(spec: lmloom.Spec) -> Options:
    """The options that decide a model's outputs."""
    tables = lmloom.as_table(spec)
    options: Options = {}
    for name in ("model", "encoder", "head", "projection"):
        options |= {f"{name}.{key}": value for key, value in tables[name].items()}
    for key in [key for key in _PARTS if key in options]:
        value = options.pop(key)
        parts = value if isinstance(value, list) else [value]
        parts = [part if isinstance(part, Mapping) else {"type": part} for part in parts]
        options |= {f"{key}.{k}": v for k, v in joined(parts).items()}
    for key in ("model.init", "model.init_scale", "model.from", "model.freeze"):
        options.pop(key, None)
    return complete({LAYERS: 1, HEADS: 1, WIDTH: 1} | options)


def as_overrides(options: Options) -> Options:
    """As `lmloom.build` takes them: layers that differ have a list of tables."""
    overrides, layers = dict(options), by_layer(options)
    for part in _BY_LAYER:
        keys = {key: key.removeprefix(f"{part}.") for key in options if key.startswith(f"{part}.")}
        if any(isinstance(options[key], tuple) for key in keys):
            tables = [{keys[k]: layer[k] for k in keys if layer[k] is not None} for layer in layers]
            overrides = {k: v for k, v in overrides.items() if k not in keys}
            overrides[part] = list(period_of(tables))
    return {key: value for key, value in overrides.items() if value is not None}
