"""The transformer encoder for lmloom, with its attention and feed-forward as parts."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "encoder",
        "transformer",
        "lmloom_transformer.transformer:Transformer",
        "A transformer, causal or bidirectional",
    )
    registry.add(
        "attention",
        "multi-head",
        "lmloom_transformer.attention:MultiHead",
        "Scaled dot-product attention in several heads",
    )
    registry.add(
        "feed_forward",
        "mlp",
        "lmloom_transformer.feed_forward:MLP",
        "Two linear maps and an activation",
    )
