"""Checks that llama.cpp will run a model as lmloom does, and writes the file."""

import contextlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import lmloom
from lmloom_huggingface.llama_cpp.architectures import ARCHITECTURES, Architecture
from lmloom_huggingface.llama_cpp.vocabulary import vocabulary
from lmloom_huggingface.matching import match
from lmloom_huggingface.options import CONTEXT, Options, complete
from lmloom_huggingface.weights import completed


class Plan(NamedTuple):
    architecture: Architecture
    options: Options
    keys: dict[str, Any]


def plan(model: lmloom.Model) -> Plan:
    """Raises what stands in the way. The weights play no part."""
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
    if (context := found.context(options)) < options[CONTEXT]:
        warnings.warn(
            f"llama.cpp has no sliding window for {found.name}, so the file's context is {context}",
            stacklevel=1,
        )
    return Plan(found, options, keys)


def write(model: lmloom.Model, path: Path, *, overwrite: bool) -> None:
    """Every tensor is float32, so no weight changes."""
    try:
        import gguf
    except ImportError:
        raise lmloom.LmloomError("this needs the gguf library: `pip install gguf`") from None
    architecture, options, keys = plan(model)
    try:
        _refuse_if_taken(path, overwrite=overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lmloom-", dir=path.parent) as drafts:
            writer = gguf.GGUFWriter(draft := Path(drafts, path.name), architecture.name)
            writer.add_name(path.stem)
            writer.add_file_type(gguf.LlamaFileType.ALL_F32)
            adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
            adders |= {str: writer.add_string, list: writer.add_array}
            for key, value in keys.items():
                adders[type(value)](key, value)
            for name, tensor in architecture.tensors(completed(model, options), options).items():
                writer.add_tensor(name, tensor.contiguous().numpy())
            with contextlib.closing(writer):
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            os.replace(draft, path)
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
