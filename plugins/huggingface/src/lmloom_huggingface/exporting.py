"""Writes a model as a folder that transformers loads without custom code."""

import json
import os
import re
import shutil
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

import lmloom
from lmloom_huggingface.checkpoint import WEIGHTS
from lmloom_huggingface.definitions import SETTINGS
from lmloom_huggingface.generation import GENERATION
from lmloom_huggingface.matching import match
from lmloom_huggingface.options import SEGMENTS, Options
from lmloom_huggingface.replacing import is_pending, replacing
from lmloom_huggingface.tensors import TABLE, Places

_NEVER = -1e9  # the logit of a mask that is no symbol of ours
_FILES = (WEIGHTS, "tokenizer.json", SETTINGS, GENERATION, "config.json")


def architecture(model: lmloom.Model) -> str:
    """The class in transformers that a model exports as. Raises what stands in the way."""
    return match(model)[0].class_name


def export(model: lmloom.Model, to: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write the config, the weights and the tokenizer. `overwrite` replaces an earlier export."""
    folder, (matched, config, tokenizer) = Path(to).expanduser(), match(model)
    _refuse_if_taken(folder, overwrite=overwrite)
    options = matched.options_of(config)
    ends = {"bos_token_id": model.tokenizer.bos, "eos_token_id": model.tokenizer.eos}
    config |= {"architectures": [matched.class_name], "vocab_size": tokenizer.size, **ends}
    stops = [model.tokenizer.eos, *model.tokenizer.stop_ids]
    documents = {
        SETTINGS: tokenizer.settings(model.spec.model.context, segments=options[SEGMENTS] > 1),
        GENERATION: ends
        | {"eos_token_id": stops if stops[1:] else stops[0], "pad_token_id": tokenizer.pad},
        "config.json": config | {"dtype": "float32"},
    }
    weights = _with_mask(_completed(model, options))
    tensors = Places(matched, config).their_tensors(weights)
    try:
        with replacing(folder, _FILES) as draft:
            _refuse_if_taken(folder, overwrite=overwrite)  # Another may have finished meanwhile.
            safetensors.torch.save_file(tensors, draft / WEIGHTS, {"format": "pt"})
            (draft / "tokenizer.json").write_text(tokenizer.engine.to_str(), "utf-8")
            for name, document in documents.items():
                (draft / name).write_text(json.dumps(document, indent=2) + "\n")
            shutil.copymode(
                draft / "config.json", draft / WEIGHTS
            )  # safetensors ignores the umask.
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise lmloom.LmloomError(f"cannot write to {folder}: {reason}") from None
    return folder


def _refuse_if_taken(folder: Path, *, overwrite: bool) -> None:
    visible = (path for path in folder.glob("*") if not path.name.startswith("."))
    if folder.is_file() or any(path.exists() or not is_pending(path) for path in visible):
        if not _is_export(folder):
            raise lmloom.LmloomError(
                f"{folder} holds other files, and no earlier export. Choose another folder."
            )
        if not overwrite:
            raise lmloom.LmloomError(f"{folder} holds a model. Replace it with --overwrite.")


def _is_export(folder: Path) -> bool:
    """Ours has these settings, and lacks the version that transformers stamps on all it saves."""
    try:
        config, settings, generation = (
            dict(json.loads((folder / name).read_bytes()))
            for name in ("config.json", SETTINGS, GENERATION)
        )
    except (OSError, ValueError, TypeError):
        return False
    return (
        config.get("dtype") == "float32"
        and settings.get("tokenizer_class") == "PreTrainedTokenizerFast"
        and {"model_type", "architectures", "pad_token_id"} <= config.keys()
        and {"model_input_names", "model_max_length"} <= settings.keys()
        and {"bos_token_id", "eos_token_id", "pad_token_id"} <= generation.keys()
        and "transformers_version" not in config
    )


def _completed(model: lmloom.Model, options: Options) -> dict[str, Tensor]:
    """The weights that predict, with zeros for those that only the family has."""
    own = {**model.state_dict(), "embedding.weight": model.embedding.weight}
    weights = {k: v.detach().float().cpu() for k, v in own.items() if not k.startswith("objective")}
    if options["encoder.positions.type"] == "learned":
        places = torch.arange(model.spec.model.context, device=model.device)
        table = model.get_submodule(TABLE.removesuffix(".weight"))
        weights[TABLE] = table(places).detach().float().cpu()
    if options[SEGMENTS]:
        weights.setdefault("encoder.segments.weight", torch.zeros(1, model.spec.encoder.width))
    if options["model.bias"] and model.spec.head.outputs != "none":
        weights.setdefault("head.bias", torch.zeros(model.spec.classes))
    biased = {
        r"encoder.*norm": options["encoder.norm_bias"],
        r".*attention\.(query|key|value)": options.get("encoder.attention.bias"),
        r".*attention\.output": options.get("encoder.attention.bias") is True,
        r".*feed_forward\.(up|gate|down)": options.get("encoder.feed_forward.bias"),
        r"head\.transform\.linear": options.get("head.transform_bias", True),
        r"head\.transform\.norm": options.get("head.norm_bias", True),
    }
    for name in list(weights):
        if any(has and re.fullmatch(rf"{module}\.weight", name) for module, has in biased.items()):
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    return weights


def _with_mask(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """There the mask is a symbol like any other. So it gets a row, and is never predicted."""
    if (mask := weights.pop("mask_embedding.weight", None)) is None:
        return weights
    rows = {"embedding.weight": mask, "head.weight": mask, "head.bias": torch.tensor([_NEVER])}
    return weights | {k: torch.cat([weights[k], row]) for k, row in rows.items() if k in weights}
