"""Writes a model as a folder that transformers loads without custom code."""

import json
import os
from pathlib import Path

import lmloom
from lmloom_huggingface import peft_adapter
from lmloom_huggingface.definitions import SETTINGS
from lmloom_huggingface.folders import as_json, holds_files, write_folder
from lmloom_huggingface.llama_cpp import writing
from lmloom_huggingface.matching import match
from lmloom_huggingface.options import SEGMENTS
from lmloom_huggingface.vetting import GENERATION
from lmloom_huggingface.weights import WEIGHTS, Places, completed, narrowest, with_mask

FORMATS = ("transformers", "peft", "gguf")


def format_of(to: str | os.PathLike[str] | None, format: str | None) -> str:
    if format not in (None, *FORMATS):
        raise lmloom.LmloomError(f'format is one of {", ".join(FORMATS)}, not "{format}"')
    return format or ("gguf" if Path(to or "").suffix.lower() == ".gguf" else "transformers")


def architecture(
    model: lmloom.Model, format: str = "transformers", *, approximate: bool = False
) -> str:
    """What a model exports as, by its name in that format. Raises what stands in the way."""
    if format == "gguf":
        return writing.plan(model, approximate=approximate).architecture.name
    if format == "peft":
        peft_adapter.settings_of(model)
    return match(model)[0].class_name


def export(
    model: lmloom.Model,
    to: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    format: str | None = None,
    approximate: bool = False,
) -> Path:
    """Write the config, the weights and the tokenizer. `overwrite` replaces an earlier export.

    The `format` is "transformers", "peft" for a LoRA alone, or "gguf", which a name in .gguf
    implies. `approximate` accepts a GGUF file that llama.cpp runs otherwise in some cases.
    """
    path, chosen = Path(to).expanduser(), format_of(to, format)
    if chosen == "gguf":
        writing.write(model, path, overwrite=overwrite, approximate=approximate)
    elif chosen == "peft":
        peft_adapter.write(model, path, overwrite=overwrite)
    else:
        _write(model, path, overwrite=overwrite)
    return path


def _write(model: lmloom.Model, folder: Path, *, overwrite: bool) -> None:
    matched, config, tokenizer = match(model)
    _refuse_if_taken(folder, overwrite)
    options = matched.options_of(config)
    tensors = Places(matched, config).their_tensors(with_mask(completed(model, options)))
    dtype = narrowest(tensors.values())
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    stops = tokenizer.stops if matched.outputs == "tokens" else tokenizer.stops[:1]
    ends = {
        "bos_token_id": model.tokenizer.bos,
        "eos_token_id": stops if len(stops) > 1 else stops[0],
    }
    config |= {"architectures": [matched.class_name], "vocab_size": tokenizer.size, **ends}
    config["dtype"] = str(dtype).removeprefix("torch.")
    generation = {**model.tokenizer.generation_defaults, **ends, "pad_token_id": tokenizer.pad}
    texts = tokenizer.files(model.spec.model.context, segments=options[SEGMENTS] > 1)
    texts |= {GENERATION: as_json(generation), "config.json": as_json(config)}
    write_folder(folder, WEIGHTS, tensors, texts, lambda: _refuse_if_taken(folder, overwrite))


def _refuse_if_taken(folder: Path, overwrite: bool) -> None:
    if folder.is_file() or holds_files(folder):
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
        config.get("dtype") in ("float32", "bfloat16", "float16")
        and settings.get("tokenizer_class") == "PreTrainedTokenizerFast"
        and {"model_type", "architectures", "pad_token_id"} <= config.keys()
        and {"model_input_names", "model_max_length"} <= settings.keys()
        and {"bos_token_id", "eos_token_id", "pad_token_id"} <= generation.keys()
        and "transformers_version" not in config
    )
