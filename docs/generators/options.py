"""The keys of a spec, and the options of each part."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import lmloom
from generators import table
from lmloom._api.parts import describe_options
from lmloom._interfaces.part import options_of
from lmloom._interfaces.spec import ModelOptions, TrainOptions

TOP = """\
[Spec files](spec-files.md) explains the syntax. The defaults on this page are those of a spec
with no preset. The preset changes some of them, and `lmloom check` prints the result.

## The top level

| Key | Holds |
|---|---|
| `seed` | The seed of the weights, the data order and dropout; 0 by default |
| `preset` | The [preset](parts.md#preset) that fills in whatever the spec leaves out |
| `extends` | Another spec, which this one is [laid over](spec-files.md#layers) |"""
TABLES = {
    "data": (
        lmloom.Data,
        "Every reader takes these keys. Its `type` adds [its own options](parts.md#data).",
    ),
    "model": (ModelOptions, "These keys describe what the core builds around the encoder."),
    "head": (
        lmloom.get("head", "labels"),
        "The head turns encodings into logits. Its `type` follows from the data unless you name "
        "[one](parts.md#head). Only `labels` and `tags` take the key `labels`, and only heads that "
        "answer once for a text take `reads`. BERT's head has both a `transform` and a `norm`.",
    ),
    "train": (TrainOptions, "Warm-up and decay belong to [`[schedule]`](parts.md#schedule)."),
}


def spec_keys() -> Iterator[str]:
    yield from ["# Spec keys\n", TOP]
    for name, field in options_of(lmloom.Spec).items():
        if name in TABLES:
            yield f"| `[{name}]` | The keys [below](#{name}) |"
        elif field.default == ():
            yield f"| `[[{name}]]` | Any number of [{name}s](parts.md#{name}) |"
        elif name != "seed":
            yield f"| `[{name}]` | One [{name}](parts.md#{name}), with its options |"
    yield ""
    for name, (cls, introduction) in TABLES.items():
        yield f"## {name}\n\n{introduction}\n"
        yield from option_table(describe_options(cls))


def parts() -> Iterator[str]:
    yield "# Parts\n"
    yield "These are all the first-party parts and their options, as `lmloom describe` gives them."
    yield "Readers and heads also take the [keys that their kind shares](spec-keys.md).\n"
    shared = {"data": lmloom.Data, "head": lmloom.Head}
    for kind, group in itertools.groupby(lmloom.list_parts(), key=lambda part: part["kind"]):
        if kind == "command":
            continue
        yield f"## {kind}\n"
        common = describe_options(shared[kind]) if kind in shared else []
        for part in (lmloom.describe(kind, listed["name"]) for listed in group):
            yield f"### `{part['name']}`\n\n{part['description']}\n"
            yield from option_table([option for option in part["options"] if option not in common])


def option_table(options: list[dict[str, Any]]) -> Iterator[str]:
    def cells(option: dict[str, Any]) -> list[str]:
        default = "" if option["default"] is None else f"`{json.dumps(option['default'])}`"
        default = "required" if option["required"] else default
        return [f"`{option['name']}`", default, option["expects"], option["help"]]

    return table(["Option", "Default", "Takes", "Meaning"], map(cells, options))
