"""Low-rank adaptation for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    summary = "Trains a low-rank change to each linear layer"
    registry.add("adapter", "lora", "lmloom_lora.adapter:LoRA", summary)
