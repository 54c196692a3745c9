from .attention import Attention
from .dot_product import DotProduct
from .feed_forward import FeedForward
from .mods import AttentionMod, Heads
from .norms import Norm
from .positions import Positions
from .residual import Layer, Residual
from .transformer import Transformer

__all__ = [
    "Attention",
    "AttentionMod",
    "DotProduct",
    "FeedForward",
    "Heads",
    "Layer",
    "Norm",
    "Positions",
    "Residual",
    "Transformer",
]
