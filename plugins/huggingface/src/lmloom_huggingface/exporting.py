"""Writes a model as a folder that transformers loads without custom code."""

import json
import os
import shutil
from pathlib import Path

import safetensors.torch

import lmloom
from lmloom_huggingface import peft_adapter
from lmloom_huggingface.checkpoint import WEIGHTS
from lmloom_huggingface.definitions import SETTINGS
from lmloom_huggingface.generation import GENERATION
from lmloom_huggingface.llama_cpp import writing
from lmloom_huggingface.matching import match
from lmloom_huggingface.options import SEGMENTS
from lmloom_huggingface.replacing import is_pending, replacing
from lmloom_huggingface.tensors import Places
from lmloom_huggingface.weights import completed, narrowest, with_mask

FORMATS = ("transformers", "peft", "gguf")

_FILES = (WEIGHTS, "tokenizer.json", SETTINGS, GENERATION, "config.json")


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
    else:
        (peft_adapter.write if chosen == "peft" else _write)(model, path, overwrite=overwrite)
    return path


def _write(model: lmloom.Model, folder: Path, *, overwrite: bool) -> None:
    matched, config, tokenizer = match(model)
    _refuse_if_taken(folder, overwrite=overwrite)
    options = matched.options_of(config)
    tensors = Places(matched, config).their_tensors(with_mask(completed(model, options)))
    dtype = narrowest(tensors.values())
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    stops = tokenizer.stops if matched.outputs == "tokens" else tokenizer.stops[:1]
    ends = {"bos_token_id": model.tokenizer.bos, "eos_token_id": stops if stops[1:] else stops[0]}
    config |= {"architectures": [matched.class_name], "vocab_size": tokenizer.size, **ends}
    documents = {
        GENERATION: {**model.tokenizer.generation_defaults, **ends, "pad_token_id": tokenizer.pad},
        "config.json": config | {"dtype": str(dtype).removeprefix("torch.")},
    }
    try:
        with replacing(folder, _FILES) as draft:
            _refuse_if_taken(folder, overwrite=overwrite)  # Another may have finished meanwhile.
            safetensors.torch.save_file(tensors, draft / WEIGHTS, {"format": "pt"})
            tokenizer.save(draft, model.spec.model.context, segments=options[SEGMENTS] > 1)
            for name, document in documents.items():
                (draft / name).write_text(json.dumps(document, indent=2) + "\n")
            shutil.copymode(
                draft / "config.json", draft / WEIGHTS
            )  # safetensors ignores the umask.
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise lmloom.LmloomError(f"cannot write to {folder}: {reason}") from None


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
        config.get("dtype") in ("float32", "bfloat16", "float16")
        and settings.get("tokenizer_class") == "PreTrainedTokenizerFast"
        and {"model_type", "architectures", "pad_token_id"} <= config.keys()
        and {"model_input_names", "model_max_length"} <= settings.keys()
        and {"bos_token_id", "eos_token_id", "pad_token_id"} <= generation.keys()
        and "transformers_version" not in config
    )
