"""From a seed to the source of a part. What is printed of a failure is the file that was run."""

import contextlib
import functools
import inspect
import os
import random
import re
import textwrap
import zlib
from pathlib import Path
from unittest import mock

import attrs

from random_modules import blocks, lines

IMPURE_ALWAYS = {*lines.IMPURE_ALWAYS, *(block.__name__ for block in blocks.IMPURE_ALWAYS)}
IMPURE = {
    *IMPURE_ALWAYS,
    *lines.IMPURE_IN_TRAINING,
    *(block.__name__ for block in blocks.IMPURE_IN_TRAINING),
}

HEADER = """import collections
import copy
import math
import random
import types

import attrs
import numpy as np
import torch
import torch.nn.functional as F
import torch.nn.utils.prune
import torch.utils.checkpoint
from torch import nn

import lmloom
import lmloom_transformer"""
FOOTER = """@lmloom.hookimpl
def lmloom_register(registry):
    registry.add(Part.kind, "random", Part)"""

# In each, BUILD stands for the lines that make the blocks, and APPLY for those that change `y`.
KINDS = {
    "feed_forward": """
        class Module(nn.Module):
            def __init__(self, width):
                super().__init__()
                BUILD
                self.down = nn.Linear(width, width)

            def forward(self, y, layout):
                APPLY
                return self.down(y)


        @attrs.frozen
        class Part(lmloom_transformer.FeedForward):
            def build(self, blueprint):
                return Module(blueprint.width)
    """,
    "norm": """
        class Module(nn.Module):
            def __init__(self, width):
                super().__init__()
                BUILD

            def forward(self, y):
                y = F.layer_norm(y, y.shape[-1:])
                APPLY
                return F.rms_norm(y, y.shape[-1:], eps=0.1)


        @attrs.frozen
        class Part(lmloom_transformer.Norm):
            def build(self, blueprint, transformer):
                return Module(blueprint.width)
    """,
    "attention_mod": """
        class Module(nn.Module):
            def __init__(self, width):
                super().__init__()
                BUILD

            def qkv_mod(self, q, k, y, x, layout):
                APPLY
                return q, k, y


        @attrs.frozen
        class Part(lmloom_transformer.AttentionMod):
            def build(self, blueprint, heads):
                return Module(heads.width)
    """,
    "residual": """
        class Module(nn.Module):
            def __init__(self, width):
                super().__init__()
                BUILD

            def forward(self, x, layers, layout):
                for layer in layers:
                    y = x + layer.attention(x)
                    APPLY
                    x = y + layer.feed_forward(y)
                return x


        @attrs.frozen
        class Part(lmloom_transformer.Residual):
            def build(self, blueprint, transformer):
                return Module(blueprint.width)
    """,
    "attention": """
        class Module(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.mixer = MIXER(width)
                BUILD

            def forward(self, y, layout, state):
                y, state = self.mixer(y, layout, state)
                APPLY
                return y, state


        @attrs.frozen
        class Part(lmloom_transformer.Attention):
            honours = ("positions", "capacity")

            def build(self, blueprint, transformer):
                return Module(blueprint.width)
    """,
    "encoder": """
        class Layer(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.mixer, self.down = MIXER(width), nn.Linear(width, width)
                BUILD

            def forward(self, y, layout, state):
                APPLY
                y, state = self.mixer(y, layout, state)
                return y + self.down(y).tanh(), state


        class Module(nn.Module):
            def __init__(self, width, layers):
                super().__init__()
                self.layers = nn.ModuleList(Layer(width) for _ in range(layers))

            def forward(self, x, layout, state):
                after = []
                for layer, own in zip(self.layers, state or [None] * len(self.layers)):
                    x, own = layer(x, layout, own)
                    after.append(own)
                return F.layer_norm(x, x.shape[-1:]), after


        @attrs.frozen
        class Part(lmloom.Encoder):
            width: int = 16
            layers: int = 2
            honours = ("capacity",)

            def build(self, blueprint):
                return Module(self.width, self.layers)
    """,
    "embedding": """
        class Module(nn.Embedding):
            def __init__(self, size, width):
                super().__init__(size, width, sparse=True)
                BUILD

            def forward(self, ids):
                y = super().forward(ids)
                APPLY
                return y


        @attrs.frozen
        class Part(lmloom.Embedding):
            def build(self, blueprint):
                return Module(blueprint.vocab_size, blueprint.width)
    """,
    "projection": """
        class Module(nn.Module):
            def __init__(self, width):
                super().__init__()
                BUILD

            def forward(self, y, head):
                APPLY
                return head(y)


        @attrs.frozen
        class Part(lmloom.Projection):
            def build(self, blueprint):
                return Module(blueprint.width)

            def log_probs(self, logits):
                return logits.log_softmax(-1)
    """,
}
SHARES = {"feed_forward": 4, "norm": 2, "attention": 2, "encoder": 3}  # The others have one each.
WIDTHS = {16: 6, 24: 2, 40: 2, 192: 1, 512: 1}  # "auto" narrows from 192, and 512 counts as large.


@attrs.frozen(kw_only=True)
class Recipe:
    """A part of some `kind` that applies its `idioms` in turn, and the model round it."""

    seed: int
    kind: str
    idioms: tuple[str, ...]
    mixer: str
    width: int
    tie: bool
    starts_at_zero: bool  # In training, the standard parts round it begin with their zeros.

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        (kind,) = draw.choices([*KINDS], [SHARES.get(kind, 1) for kind in KINDS])
        pools = [[*lines.VIEWS], [*lines.LINES], [*lines.LINES], [*blocks.BLOCKS], [*blocks.BLOCKS]]
        pools = [[idiom for idiom in pool if suits(idiom, kind)] for pool in pools]
        idioms = [draw.choice(pool) for pool in draw.sample(pools, draw.randint(2, 4))]
        return cls(
            seed=seed,
            kind=kind,
            idioms=tuple(dict.fromkeys(idioms)),
            mixer=draw.choice(blocks.MIXERS).__name__,
            width=draw.choices([*WIDTHS], [*WIDTHS.values()])[0],
            tie=draw.random() < 0.25,
            starts_at_zero=draw.random() < 0.25,
        )

    @property
    def is_a_function(self):
        """Whether, in evaluation, a text has one distribution however its passes are arranged."""
        return IMPURE_ALWAYS.isdisjoint(self.idioms)

    @functools.cached_property
    def source(self):
        build, apply = [], ["width = y.shape[-1]"]
        for idiom in self.idioms:
            if idiom in blocks.BLOCKS:
                build.append(f"self.{idiom.lower()} = {idiom}(width)")
                apply.append(f"y = self.{idiom.lower()}(y)")
            else:
                apply += textwrap.dedent(lines.LINES[idiom]).strip().splitlines()
        part = textwrap.dedent(KINDS[self.kind]).strip().replace("MIXER", self.mixer)
        part = _filled(_filled(part, "BUILD", build), "APPLY", apply)
        return "\n\n\n".join([HEADER, *dict.fromkeys(_definitions(part)), part, FOOTER]) + "\n"

    @contextlib.contextmanager
    def installed(self):
        """In the block, a one-file plugin in the working directory supplies the part "random"."""
        source = self.source
        name = f"part_{zlib.crc32(source.encode()):x}"
        if not (registry := Path(f"{name}.toml").resolve()).exists():
            Path(f"{name}.py").write_text(source)
            registry.write_text(f'[plugins.{name}]\nmodule = "{name}.py"\n')
        with mock.patch.dict(os.environ, LMLOOM_REGISTRY=str(registry)):
            yield

    def spec(self, width, *, zeros=False):
        """A model with the part, whose matrices are all drawn at random unless `zeros` stay."""
        shares = self.kind in ("residual", "encoder") or "layout.memo" in self.source
        part, layers = {"type": "random"}, 2 if shares else 1
        model = {"context": 32, "tie": self.tie, "bias": False}
        model |= {} if zeros else {"init": "normal", "init_scale": 0.7 / width**0.5}
        encoder = {"type": "transformer", "width": width, "layers": layers, "heads": 2}
        encoder["feed_forward"] = {"type": "mlp", "expansion": 1}
        spec = {"tokenizer": "byte", "model": model, "encoder": encoder, "regularizer": []}
        match self.kind:
            case "encoder":
                spec["encoder"] = part | {"width": width, "layers": layers}
            case "projection":
                spec["projection"] = part
            case "embedding":
                model["embedding"] = part
            case "attention_mod":
                encoder |= {"heads": 1, "attention": {"type": "multi-head", "mods": [part]}}
            case "attention":
                encoder |= {"attention": part, "positions": "none"}
            case _:
                encoder[self.kind] = part
        return spec


def suits(idiom, kind):
    """A projection gets its rows a chunk at a time, so it has to be a function of each row."""
    if idiom in lines.WITH_LAYOUT:
        return kind not in ("norm", "embedding", "projection")
    return kind != "projection" or idiom not in IMPURE


def _filled(template, marker, statements):
    def indented(match):
        return "".join(f"{match[1]}{statement}\n" for statement in statements)

    return re.sub(rf"( +){marker}\n", indented, template)


def _definitions(source):
    """The source of each block that `source` uses, after that of the classes which it uses."""
    for name in re.findall(r"(?:= |return |, )([A-Z]\w+)[.(]", source):
        if inspect.isclass(used := getattr(blocks, name, None)):
            yield from _definitions(definition := _source_of(used))
            yield definition


@functools.cache
def _source_of(cls):
    return inspect.getsource(cls).strip()
