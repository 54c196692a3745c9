"""From ids to what the encoder receives."""

import attrs
import torch
from torch import Tensor, nn

from lmloom._config.spec import Spec
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.state import State


def input_width(spec: Spec) -> int:
    encoder = spec.encoder
    width = spec.model.embedding.own_width(spec.tokenizer.size) or encoder.width
    if spec.model.tie and width != encoder.output_width:
        raise LmloomError(
            f"model.tie: the embedding has width {width}, "
            f"but the encoder's outputs have {encoder.output_width}. Make them equal, or set "
            "model.tie = false."
        )
    return width if encoder.any_input_width else encoder.width


def build_embedding(spec: Spec, blueprint: Blueprint) -> nn.Module:
    part = spec.model.embedding
    module = part.build(blueprint)
    shape = blueprint.vocab_size, blueprint.width
    if blueprint.tied and getattr(getattr(module, "weight", None), "shape", None) != shape:
        raise LmloomError(
            f"model.tie: the module of {type(part).__name__} has no `weight` of {list(shape)}. "
            "Set model.tie = false."
        )
    return module


def build_mask_embedding(width: int) -> nn.Embedding:
    """The vector of a mask that is no symbol. It is apart, so a tied matrix has no row for it."""
    mask = nn.Embedding(1, width)
    nn.init.normal_(mask.weight, std=0.1)
    return mask


def completed(layout: Layout, ids: Tensor, state: State, spec: Spec) -> Layout:
    """The layout of one pass, unless the encoder would misread it."""
    encoder, context, time = spec.encoder, spec.model.context, ids.shape[1]
    if time > context and not (encoder.recurrent or encoder.extrapolates):
        raise LmloomError(f"{time} tokens do not fit in model.context = {context}")
    positions, documents = layout.positions, layout.documents
    if documents is not None and state is not None:
        raise LmloomError("a row of several documents cannot follow a state")
    for name in ("positions", "documents", "capacity"):
        if getattr(layout, name) is not None and name not in encoder.honours:
            raise LmloomError(f'this encoder, or a part in it, does not honour "{name}"')
    if documents is not None and positions is None and "positions" in encoder.honours:
        positions = _places_in(documents)
    return attrs.evolve(layout, ids=ids, positions=positions)


def with_history(ids: Tensor, before: Tensor, documents: Tensor | None, bos: int) -> Tensor:
    """Each id after its n predecessors: [batch, time, n + 1]. `before` has the first one's."""
    look_back = before.shape[1]
    windows = torch.cat([before, ids], 1).unfold(1, look_back + 1, 1)
    if documents is None:
        return windows
    distances = torch.arange(look_back, -1, -1, device=ids.device)
    return windows.where(distances <= _places_in(documents)[..., None], bos)


def _places_in(documents: Tensor) -> Tensor:
    """They count from 0 again wherever a document begins."""
    places = torch.arange(documents.shape[1], device=documents.device)
    return places - (places * (documents != documents.roll(1, 1))).cummax(1).values
