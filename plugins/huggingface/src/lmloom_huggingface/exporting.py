"""Writes a model as a folder that transformers loads without custom code."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import lmloom
from lmloom_huggingface.checkpoint import WEIGHTS
from lmloom_huggingface.configs import first_position, options_of
from lmloom_huggingface.families import ATTENTION_BIAS, MLP_BIAS, SEGMENTS, Family
from lmloom_huggingface.matching import match
from lmloom_huggingface.tensors import POSITIONS, their_tensors

_NEVER = -1e9  # the logit of a mask that is no symbol of ours


def architecture(model: lmloom.Model) -> str:
    """The class in transformers that a model exports as. Raises what stands in the way."""
    return _class_name(match(model)[0], model)


def export(model: lmloom.Model, to: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write the config, the weights and the tokenizer. `overwrite` replaces an earlier export."""
    folder, (family, config, tokenizer) = Path(to).expanduser(), match(model)
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        if not (folder / "config.json").is_file():
            raise lmloom.LmloomError(f"{folder} holds other files. Choose another folder.")
        if not overwrite:
            raise lmloom.LmloomError(f"{folder} holds a model. Replace it with --overwrite.")
    options = options_of(family, config)
    ends = {"bos_token_id": model.tokenizer.bos, "eos_token_id": model.tokenizer.eos}
    config |= {"architectures": [_class_name(family, model)], "vocab_size": tokenizer.size, **ends}
    documents = {
        "tokenizer_config.json": tokenizer.settings(
            model.spec.model.context, segments=options[SEGMENTS] > 1
        ),
        "generation_config.json": ends | {"pad_token_id": tokenizer.pad},
        "config.json": config | {"dtype": "float32"},
    }
    weights = _with_mask(_completed(model, options))
    tensors = their_tensors(family, weights, first_position(family, config))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as draft:
            safetensors.torch.save_file(tensors, Path(draft, WEIGHTS), {"format": "pt"})
            Path(draft, "tokenizer.json").write_text(tokenizer.engine.to_str(), "utf-8")
            for name, document in documents.items():
                Path(draft, name).write_text(json.dumps(document, indent=2) + "\n")
            for name in (WEIGHTS, "tokenizer.json", *documents):
                Path(draft, name).replace(folder / name)
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise lmloom.LmloomError(f"cannot write to {folder}: {reason}") from None
    return folder


def _class_name(family: Family, model: lmloom.Model) -> str:
    return family.class_name + ("Model" if model.spec.head.outputs == "none" else family.suffix)


def _completed(model: lmloom.Model, options: Mapping[str, Any]) -> dict[str, Tensor]:
    """The weights that predict, with zeros for those that only the family has."""
    own = {**model.state_dict(), "embedding.weight": model.embedding.weight}
    weights = {k: v.detach().float().cpu() for k, v in own.items() if not k.startswith("objective")}
    if options["encoder.positions"] == "learned":
        places = torch.arange(model.spec.model.context, device=model.device)
        table = model.get_submodule(POSITIONS.removesuffix(".weight"))
        weights[POSITIONS] = table(places).detach().float().cpu()
    if options[SEGMENTS]:
        weights.setdefault("encoder.segments.weight", torch.zeros(1, model.spec.encoder.width))
    if options["model.bias"] and model.spec.head.outputs != "none":
        weights.setdefault("head.bias", torch.zeros(model.spec.classes))
    biased = {"norm.": "encoder.norm_bias", ".attention.": ATTENTION_BIAS, "forward.": MLP_BIAS}
    for name in [name for name in weights if name.endswith(".weight")]:
        if any(part in name and options[option] for part, option in biased.items()):
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    return weights


def _with_mask(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """There the mask is a symbol like any other. So it gets a row, and is never predicted."""
    if (mask := weights.pop("mask_embedding.weight", None)) is None:
        return weights
    rows = {"embedding.weight": mask, "head.weight": mask, "head.bias": torch.tensor([_NEVER])}
    return weights | {k: torch.cat([weights[k], row]) for k, row in rows.items() if k in weights}
