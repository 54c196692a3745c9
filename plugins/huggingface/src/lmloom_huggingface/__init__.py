"""Opens Hugging Face models as lmloom parts, and exports lmloom models to transformers."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(__name__, submod_attrs={"exporting": ["export"]})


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
        "Write a folder that transformers loads",
    )
