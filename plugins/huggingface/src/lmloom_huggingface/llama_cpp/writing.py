"""Checks that llama.cpp will run a model as lmloom does, and writes the file."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lmloom
from lmloom_huggingface.llama_cpp.architectures import ARCHITECTURES, Architecture
from lmloom_huggingface.llama_cpp.vocabulary import differences, model_name, vocabulary
from lmloom_huggingface.matching import match
from lmloom_huggingface.options import CONTEXT, Options, complete
from lmloom_huggingface.portable import PortableTokenizer
from lmloom_huggingface.weights import completed, narrowest


class Plan(NamedTuple):
    architecture: Architecture
    options: Options
    keys: dict[str, Any]
    tokenizer: PortableTokenizer


def plan(model: lmloom.Model, *, approximate: bool) -> Plan:
    """Work out the file's keys, or raise what stands in the way. The weights play no part."""
    matched, config, tokenizer = match(model)
    found = ARCHITECTURES.get(matched.family.model_type)
    if not found or matched.outputs != "tokens":
        raise lmloom.LmloomError(
            f"cannot export as GGUF: it is a {matched.class_name}, and GGUF is written only for "
            f"models that generate, of the families {', '.join(sorted(ARCHITECTURES))}"
        )
    options = complete(matched.options_of(config))
    if needs := [*found.needs(options)]:
        heading = f"cannot export as GGUF: in llama.cpp, {found.name} needs:"
        raise lmloom.LmloomError("\n  ".join([heading, *needs]))
    keys = {f"{found.name}.{key}": value for key, value in found.keys(options).items()}
    keys |= vocabulary(model.tokenizer, tokenizer)
    unlike = [*differences(tokenizer)]
    context = found.context(options)
    if context < options[CONTEXT]:
        unlike.append(f"have a context of {context} tokens, as it has no window for {found.name}")
    defaults = model.tokenizer.generation_defaults
    unlike += [f"generate without {key}" for key in defaults if key != "repetition_penalty"]
    if unlike and not approximate:
        heading = "cannot export as GGUF unless you give --approximate, as llama.cpp would:"
        raise lmloom.LmloomError("\n  ".join([heading, *unlike]))
    return Plan(found, options, keys, tokenizer)


def write(model: lmloom.Model, path: Path, *, overwrite: bool, approximate: bool) -> None:
    """Matrices have 16 bits if no weight changes by that. llama.cpp wants the rest in float32."""
    try:
        import gguf
    except ImportError:
        raise lmloom.LmloomError("this needs the gguf library: `pip install gguf`") from None
    architecture, options, keys, tokenizer = plan(model, approximate=approximate)
    tensors = architecture.tensors(completed(model, options), options)
    matrices = {k: v for k, v in tensors.items() if v.ndim > 1 and k != "position_embd.weight"}
    dtype = narrowest(matrices.values())
    width = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[dtype]
    try:
        _refuse_if_taken(path, overwrite=overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        with lmloom.atomic_file(path) as draft:
            writer = gguf.GGUFWriter(draft, architecture.name)
            writer.add_name(model_name(path.stem, tokenizer))
            writer.add_file_type(
                gguf.LlamaFileType["ALL_F32" if width == "F32" else f"MOSTLY_{width}"]
            )
            if penalty := model.tokenizer.generation_defaults.get("repetition_penalty"):
                writer.add_float32("general.sampling.penalty_repeat", penalty)
                writer.add_int32("general.sampling.penalty_last_n", architecture.context(options))
            adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
            adders |= {str: writer.add_string, list: writer.add_array}
            for key, value in keys.items():
                adders[type(value)](key, value)
            for name, tensor in tensors.items():
                if name in matrices and dtype != torch.float32:  # numpy has no bfloat16.
                    raw = tensor.to(dtype).contiguous().view(torch.uint8).numpy()
                    writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType[width])
                else:
                    writer.add_tensor(name, tensor.contiguous().numpy())
            with contextlib.closing(writer):
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
    except OSError as error:
        raise lmloom.LmloomError(f"cannot write {path}: {error.strerror or error}") from None


def _refuse_if_taken(path: Path, *, overwrite: bool) -> None:
    if not path.exists():
        return
    if not path.is_file() or not _is_gguf(path):
        raise lmloom.LmloomError(f"{path} exists, and is no GGUF file. Choose another name.")
    if not overwrite:
        raise lmloom.LmloomError(f"{path} holds a model. Replace it with --overwrite.")


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
