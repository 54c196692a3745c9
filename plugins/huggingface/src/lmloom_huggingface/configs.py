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
from lmloom_huggingface.vetting import unimplemented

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
_NEVER = (
    "auto_map",
    "quantization_config",
    "pruned_heads",
    "add_cross_attention",
    "per_layer_config",
    "attention_chunk_size",
    "transformers_weights",
)

KEYS = {*_NEVER, "head_dim", "is_causal"}.union(
    *((*family.only, *(each.key for each in family.settings)) for family in FAMILIES.values())
)
"""The keys that are honoured or refused. transformers ignores those of one family in another."""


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
    if not family.after_padding:
        return 0
    if not isinstance(pad := config.get("pad_token_id", 1), int):
        raise unimplemented("pad_token_id", pad)
    return pad + 1


def options_of(family: Family, config: Mapping[str, Any]) -> Options:
    config = _flattened(config)
    config |= {key: config[alias] for alias, key in family.aliases.items() if config.get(alias)}
    options = dict(family.options)
    for key, default, names in family.settings:
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, str if isinstance(default, str) else int | float | None):
            raise unimplemented(key, value)
        if ACTIVATION in names and not (value := _ACTIVATIONS.get(str(value))):
            raise unimplemented(key, config[key])
        options |= dict.fromkeys(names.split(), value)
    if not options[WIDTH] > 0 < options[HEADS]:
        raise unimplemented("the width and the heads", [options[WIDTH], options[HEADS]])
    options[INNER] = options[INNER] / options[WIDTH] if options[INNER] else 4.0
    options[CONTEXT] -= first_position(family, config)
    if options[KV_HEADS] == options[HEADS]:
        options[KV_HEADS] = None
    only = {**family.only, "head_dim": options[WIDTH] // options[HEADS]}
    only["is_causal"] = not family.masked
    for key, value in config.items():
        if value if key in _NEVER else value is not None and value != only.get(key, value):
            raise unimplemented(key, value)
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise unimplemented("layer_types", config["layer_types"])
    return options


def labels_of(config: Mapping[str, Any]) -> list[str]:
    """A head that scores each label apart, or gives a number, has no distribution over labels."""
    if config.get("problem_type") not in (None, "single_label_classification"):
        raise unimplemented("problem_type", config["problem_type"])
    names = config.get("id2label") or {}
    if not isinstance(count := config.get("num_labels") or len(names) or 2, int):
        raise unimplemented("num_labels", count)
    if count != len(names):
        names = {str(number): f"LABEL_{number}" for number in range(count)}
    numbers = [str(number) for number in range(len(names))]
    if not isinstance(names, dict) or len(names) < 2 or names.keys() != set(numbers):
        raise unimplemented("id2label", names)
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
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise unimplemented("rope_parameters", rope)
    return {**config, **rope, "rope_type": rope.get("rope_type") or rope.get("type")}
