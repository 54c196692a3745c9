"""Opens Hugging Face models as lmloom parts, and exports lmloom models to transformers."""

import lazy_loader

import lmloom
from lmloom_huggingface.families import FAMILIES as _FAMILIES

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "model_source",
        "hf",
        "lmloom_huggingface.source:Hub",
        "A model on the Hugging Face Hub, or a folder in its format",
    )
    registry.add(
        "tokenizer",
        "hf",
        "lmloom_huggingface.tokenizer:Pretrained",
        "The tokenizer of a Hugging Face model",
    )
    registry.add(
        "command",
        "export",
        "lmloom_huggingface.commands:Export",
        "Write a model for transformers, PEFT or llama.cpp",
    )
    for name, (cls, summary) in _FAMILIES.items():
        module = f"lmloom_huggingface.families.{name.replace('-', '_')}"
        registry.add("family", name, f"{module}:{cls}", summary)
