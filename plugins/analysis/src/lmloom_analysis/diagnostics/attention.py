"""Where each head of attention looks, in any module that lets its weights be `observed`."""

import contextlib
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

import lmloom
from lmloom_analysis import plots

MOST_TOKENS, MOST_WEIGHTS = 512, 2**22

_LABELLED_MAPS, _LABELLED_TOKENS = 12, 48


def attention(
    model: lmloom.Model, text: str, *, layers: Sequence[int] = (), heads: Sequence[int] = ()
) -> dict[str, Any]:
    """Find the weights of attention on a text, after every mask and mod.

    The result has the `tokens`, from BOS on, and the `maps`. Each has its `layer`, its `head`, and
    `weights[query][key]`. `layers` and `heads` choose some, counting from 0. If a layer attends
    more than once, as in a loop, `call` counts those times.
    """
    if not isinstance(text, str) or isinstance(layers, int) or isinstance(heads, int):
        raise lmloom.LmloomError("attention takes one text, and lists of layers and of heads")
    ids, found = _inputs(model, text), list[tuple[int, Tensor]]()
    modules = [(name, m) for name, m in model.named_modules() if hasattr(m, "observed")]
    if not modules:
        raise lmloom.LmloomError("this model has no attention that uses DotProduct")
    numbers = [_layer_of(name, place) for place, (name, _) in enumerate(modules)]
    _refuse_unless_among("layer", layers, numbers)

    def keep(layer: int, weights: Tensor) -> None:
        if weights.shape[2:] != (len(ids), len(ids)) or len(weights) != 1:
            raise lmloom.LmloomError(f"the queries and keys of layer {layer} are not the tokens")
        _refuse_unless_among("head", heads, range(weights.shape[1]))
        found.append((layer, weights[0, [*heads] or slice(None)].float().cpu()))
        if sum(each.numel() for _, each in found) > MOST_WEIGHTS:
            raise lmloom.LmloomError(
                f"that is over {MOST_WEIGHTS:,} weights. Choose a layer, a head or a shorter text."
            )

    with contextlib.ExitStack() as stack:
        for layer, (_, module) in zip(numbers, modules, strict=True):
            if layer in layers or not layers:
                stack.enter_context(module.observed(functools.partial(keep, layer)))
        model.encodings(text)
    calls = [[n for n, _ in found[:place]].count(layer) for place, (layer, _) in enumerate(found)]
    maps = [
        {"layer": layer, "call": call, "head": head, "weights": own.tolist()}
        for (layer, weights), call in zip(found, calls, strict=True)
        for head, own in zip(heads or range(len(weights)), weights, strict=True)
    ]
    return {"tokens": ["BOS", *map(model.tokenizer.spelling, ids[1:])], "maps": maps}


def _inputs(model: lmloom.Model, text: str) -> list[int]:
    """The ids that `model.encodings` reads."""
    spec, tokenizer = model.spec, model.tokenizer
    own, most = tokenizer.encode(text), min(spec.model.context, MOST_TOKENS)
    if not own:
        raise lmloom.LmloomError("the text is empty, so there is nothing to attend to")
    both_ways = spec.encoder.direction == "bidirectional"
    ids = [tokenizer.bos, *([*own, tokenizer.eos] if both_ways else spec.as_prompt(own))]
    if len(ids) > most:
        raise lmloom.LmloomError(f"the text has {len(ids):,} tokens, and a map can have {most:,}")
    return ids


def _layer_of(name: str, otherwise: int) -> int:
    found = re.search(r"layers\.(\d+)", name)
    return int(found[1]) if found else otherwise


def _refuse_unless_among(noun: str, asked: Sequence[int], known: Sequence[int]) -> None:
    for number in asked:
        if number not in known:
            choices = ", ".join(map(str, dict.fromkeys(known)))
            raise lmloom.LmloomError(f"{noun} {number} has no map. Choose from: {choices}.")


def layer_name(one: Mapping[str, Any]) -> str:
    return f"{one['layer']} (call {one['call']})" if one["call"] else str(one["layer"])


def plot_attention(data: Mapping[str, Any]) -> Figure:
    """A few maps have their tokens on their axes, and many are the tiles of one picture."""
    maps, tokens = data["maps"], data["tokens"]
    columns = len({each["head"] for each in maps})
    rows = math.ceil(len(maps) / columns)
    if len(maps) > _LABELLED_MAPS:
        return _mosaic(maps, rows, columns)
    columns = min(columns if columns > 1 else len(maps), 4)
    rows, labelled = math.ceil(len(maps) / columns), len(tokens) <= _LABELLED_TOKENS
    side = max(3.0, 1.2 + 0.15 * len(tokens)) if labelled else 3.5
    figure = Figure((side * columns + 0.8, side * rows + 0.4), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).flatten()
    for axes, each in zip(grid, maps, strict=False):
        image = axes.imshow(each["weights"], cmap="Blues", vmin=0, vmax=1)
        axes.set_title(f"layer {layer_name(each)}, head {each['head']}", fontsize=10)
        if labelled:
            labels = [plots.label(token.replace(" ", "·"), 14) for token in tokens]
            axes.set_xticks(range(len(tokens)), labels, rotation=90, fontsize=8)
            axes.set_yticks(range(len(tokens)), labels, fontsize=8)
    for axes in grid[len(maps) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=grid.tolist(), shrink=0.6, label="weight")
    figure.supxlabel("The token of each row looks at those of the columns.", fontsize=10)
    return figure


def _mosaic(maps: Sequence[Mapping[str, Any]], rows: int, columns: int) -> Figure:
    size = len(maps[0]["weights"])
    pitch = size + max(size // 10, 1)
    picture = np.full((rows * pitch, columns * pitch), np.nan, np.float32)
    for place, each in enumerate(maps):
        top, left = (pitch * index for index in divmod(place, columns))
        picture[top : top + size, left : left + size] = each["weights"]
    inches = min(1.2, 40 / max(rows, columns))
    figure = Figure((inches * columns + 1.6, inches * rows + 0.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(picture, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    heads, layers = [m["head"] for m in maps[:columns]], [*map(layer_name, maps[::columns])]
    axes.set_xticks(np.arange(columns) * pitch + (size - 1) / 2, heads)
    axes.set_yticks(np.arange(rows) * pitch + (size - 1) / 2, layers)
    axes.set(xlabel="head", ylabel="layer", frame_on=False)
    axes.xaxis.set(ticks_position="top", label_position="top")
    figure.colorbar(image, shrink=min(3 / rows, 0.8), label="weight")
    return figure
