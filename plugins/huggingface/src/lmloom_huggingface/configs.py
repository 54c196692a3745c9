"""From config.json to the keys of a spec, and back."""

import json
from collections.abc import Mapping
from typing import Any

import lmloom
from lmloom_huggingface.families import (
    ACTIVATION,
    CLASSIFIER,
    CONTEXT,
    FAMILIES,
    HEADS,
    INNER,
    KV_HEADS,
    TAGGER,
    WIDTH,
    Family,
)

Options = dict[str, Any]
"""A spec by its dotted keys, as `overrides` takes them."""

_ACTIVATIONS = {  # theirs to ours
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_new": "gelu-tanh",
    "relu": "relu",
    "relu2": "squared-relu",
    "swish": "silu",
    "silu": "silu",
}
_NEVER = ("auto_map", "quantization_config", "pruned_heads", "add_cross_attention")


def family_of(config: Mapping[str, Any]) -> Family:
    if family := FAMILIES.get(str(config.get("model_type"))):
        classes = str(config.get("architectures"))
        return family.predicting(
            "labels" if CLASSIFIER in classes else "tags" * (TAGGER in classes)
        )
    raise lmloom.LmloomError(
        f"its architecture, model_type = {json.dumps(config.get('model_type'))}, is not one of "
        f"{', '.join(sorted(FAMILIES))}"
    )


def first_position(family: Family, config: Mapping[str, Any]) -> int:
    return int(config.get("pad_token_id", 1)) + 1 if family.after_padding else 0


def options_of(family: Family, config: Mapping[str, Any]) -> Options:
    config = _flattened(config)
    options = dict(family.options)
    for key, default, names in family.settings:
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, str if isinstance(default, str) else int | float | None):
            raise _unimplemented(key, value)
        if ACTIVATION in names and not (value := _ACTIVATIONS.get(str(value))):
            raise _unimplemented(key, config[key])
        options |= dict.fromkeys(names.split(), value)
    if not options[WIDTH] > 0 < options[HEADS]:
        raise _unimplemented("the width and the heads", [options[WIDTH], options[HEADS]])
    options[INNER] = options[INNER] / options[WIDTH] if options[INNER] else 4.0
    options[CONTEXT] -= first_position(family, config)
    if options[KV_HEADS] == options[HEADS]:
        options[KV_HEADS] = None
    only = {**family.only, "head_dim": options[WIDTH] // options[HEADS]}
    for key, value in config.items():
        if value if key in _NEVER else value is not None and value != only.get(key, value):
            raise _unimplemented(key, value)
    return options


def labels_of(config: Mapping[str, Any]) -> list[str]:
    """A head that scores each label apart, or gives a number, has no distribution over labels."""
    if config.get("problem_type") not in (None, "single_label_classification"):
        raise _unimplemented("problem_type", config["problem_type"])
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    numbers = [str(number) for number in range(len(names))]
    if not isinstance(names, dict) or len(names) < 2 or names.keys() != set(numbers):
        raise _unimplemented("id2label", names)
    return [str(names[number]) for number in numbers]


def config_of(family: Family, options: Options, pad: int | None) -> dict[str, Any]:
    """The nearest config. Where `options` has no value for a setting, it is the default."""
    config: dict[str, Any] = {"model_type": family.model_type, "pad_token_id": pad}
    theirs = {ours: name for name, ours in _ACTIVATIONS.items()}
    values = dict(options)
    values[CONTEXT] += first_position(family, config)
    values[ACTIVATION] = theirs.get(options.get(ACTIVATION, ""))
    if INNER in options:
        values[INNER] = max(round(options[INNER] * options[WIDTH]), 1)
    if labels := options.get("head.labels"):
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    for key, default, names in family.settings:
        value = values.get(names.split()[0])
        config[key] = default if value is None else value
    return config


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rotation's settings have had three homes, and two names for their type."""
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    return {**config, **rope, "rope_type": rope.get("type") or rope.get("rope_type")}


def _unimplemented(key: str, value: object) -> lmloom.LmloomError:
    return lmloom.LmloomError(
        f"config.json sets {key} = {json.dumps(value)[:80]}, which changes the model's output "
        "and is not implemented"
    )
