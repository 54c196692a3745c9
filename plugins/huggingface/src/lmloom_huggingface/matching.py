"""Which family can express a model, or else what stands in the way.

A model's options go to a config and back. Whatever comes back changed, that family cannot hold.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import lmloom
from lmloom_huggingface.configs import Options, config_of, options_of
from lmloom_huggingface.families import FAMILIES, HEADS, INNER, KV_HEADS, SEGMENTS, WIDTH, Family
from lmloom_huggingface.portable import PortableTokenizer


def match(model: lmloom.Model) -> tuple[Family, dict[str, Any], PortableTokenizer]:
    """The family, its config and the tokenizer, or an error about the family that comes nearest."""
    options = dict(_dotted(lmloom.as_table(model.spec)))
    masked, outputs = model.spec.encoder.direction == "bidirectional", model.spec.head.outputs
    if "head.type" in options or outputs not in ("tokens", "none", "labels", "tags"):
        name = options.get("head.type", outputs)
        raise lmloom.LmloomError(f"cannot export: a {name} head is not implemented")
    if not hasattr(model.tokenizer, "tokenizer_json"):
        name = options["tokenizer.type"]
        raise lmloom.LmloomError(f'cannot export: the tokenizer "{name}" has no tokenizer_json')
    tokenizer = PortableTokenizer(model.spec)
    if options.get(KV_HEADS, 0) == options.get(HEADS):
        del options[KV_HEADS]
    pads_apart = tokenizer.pad == 1 != model.tokenizer.eos
    obstacles = {}
    for family in (each.predicting(outputs) for each in FAMILIES.values()):
        if family.masked == masked and (pads_apart or not family.after_padding):
            widened = _widened(family, options)
            config = config_of(
                family, widened, tokenizer.pad if masked or outputs == "labels" else None
            )
            found = [*_differences(widened, options_of(family, config)), *_others(model, options)]
            if not found:
                return family, config, tokenizer
            obstacles[family.class_name] = found
    nearest = min(obstacles, key=lambda name: len(obstacles[name]))
    heading = f"cannot export: no family in transformers is like it. The nearest, {nearest}, needs:"
    raise lmloom.LmloomError("\n  ".join([heading, *obstacles[nearest]]))


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _widened(family: Family, options: Options) -> Options:
    """A bias or a segment can be zero, and a table of positions can hold sinusoids."""
    wider = {key: True for key, value in family.options.items() if "bias" in key and value}
    for _, _, names in family.settings:
        wider.pop(names, None)
    if options.get("encoder.positions") == "sinusoidal":
        options = options | {"encoder.positions": "learned"}
    if any(setting.options == SEGMENTS for setting in family.settings):
        options = options | {SEGMENTS: options.get(SEGMENTS) or 1}
    return options | wider


def _differences(ours: Options, theirs: Options) -> Iterator[str]:
    """The options of a part that is of the wrong type are beside the point."""
    wrong: list[str] = ["head."] * (ours["head.outputs"] == "none")
    for key in sorted(theirs, key=lambda key: (key.count("."), not key.endswith(".type"))):
        if key == INNER or key.startswith(tuple(wrong)) or ours.get(key) == theirs[key]:
            continue
        if key.endswith(".type"):
            wrong.append(key.removesuffix("type"))
        wanted = f"no {key}" if theirs[key] is None else f"{key} = {json.dumps(theirs[key])}"
        yield f"{wanted}, not {json.dumps(ours.get(key))}"


def _others(model: lmloom.Model, options: Options) -> Iterator[str]:
    for index, regularizer in enumerate(model.spec.regularizer):
        if _acts_in_evaluation(regularizer):
            name = lmloom.as_table(regularizer)["type"]
            yield f'no regularizer[{index}], as "{name}" is part of the trained model'
    for index, adapter in enumerate(model.spec.adapter):
        if adapter.lasting:
            name = lmloom.as_table(adapter)["type"]
            yield f'no adapter[{index}], as "{name}" is part of the trained model'
    if options["model.end_prompt"]:
        yield "model.end_prompt = false, not true"
    if options.get("encoder.positions") == "rotary" and options[WIDTH] // options[HEADS] % 2:
        yield f"an even {WIDTH} / {HEADS}"


def _acts_in_evaluation(regularizer: lmloom.Regularizer) -> bool:
    """Unlike dropout, whose modules then have no state and change nothing."""
    sites = regularizer.sites or ("embedding", "hidden", "output")
    modules = [module for site in sites if (module := regularizer.build(site, 4)) is not None]
    x = torch.linspace(-1000, 1000, 16).view(2, 2, 4)
    return any(m.state_dict() or not m.eval()(x.clone(), lmloom.Layout()).equal(x) for m in modules)
