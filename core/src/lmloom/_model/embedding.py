"""From symbols to vectors."""

import math

import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._interfaces.encoder import Encoder


class OneHot(nn.Module):
    """Each symbol is the basis vector of its index."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.embedding_dim = size
        self.one = nn.Buffer(torch.ones(()), persistent=False)  # It follows the model's `to`.

    @property
    def weight(self) -> Tensor:
        return torch.diag(self.one.expand(self.embedding_dim))

    def forward(self, ids: Tensor) -> Tensor:
        return self.one.new_zeros(*ids.shape, self.embedding_dim).scatter_(-1, ids[..., None], 1)


def build_embedding(
    size: int, encoder: Encoder, *, one_hot: bool, tie: bool
) -> nn.Embedding | OneHot:
    width = size if one_hot else encoder.width
    if tie and width != encoder.output_width:
        raise LmloomError(
            f"model.tie: the {'one-hot' if one_hot else 'learned'} embedding has width {width}, "
            f"but the encoder's outputs have {encoder.output_width}. Make them equal, or set "
            "model.tie = false."
        )
    if one_hot and (encoder.any_input_width or encoder.width == size):
        return OneHot(size)
    # Other encoders need a matrix to bring one-hot inputs to their width, which is this table.
    embedding = nn.Embedding(size, encoder.width)
    # A tied table must start small, or each symbol begins by predicting itself.
    nn.init.normal_(embedding.weight, std=0.6 / math.sqrt(width) if tie else 0.3)
    return embedding


def build_mask_embedding(width: int) -> nn.Embedding:
    """The vector of a mask that is no symbol. It is apart, so a tied matrix has no row for it."""
    mask = nn.Embedding(1, width)
    nn.init.normal_(mask.weight, std=0.1)
    return mask
