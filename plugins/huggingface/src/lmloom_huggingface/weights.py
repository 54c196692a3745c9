"""A model's weights as another library needs them."""

import re
from collections.abc import Collection
from typing import cast

import torch
from torch import Tensor

import lmloom
from lmloom_huggingface.options import SEGMENTS, Options
from lmloom_huggingface.tensors import TABLE

_NEVER = -1e9  # the logit of a mask that is no symbol of ours


def completed(model: lmloom.Model, options: Options) -> dict[str, Tensor]:
    """The weights that predict, with zeros for those that only the family has."""
    own = model.merged_weights()
    if "embedding.weight" not in own:  # The module works its table out.
        own["embedding.weight"] = cast(Tensor, model.embedding.weight)
    weights = {k: v.detach().float().cpu() for k, v in own.items() if not k.startswith("objective")}
    if options["encoder.positions.type"] == "learned":
        places = torch.arange(model.spec.model.context, device=model.device)
        table = model.get_submodule(TABLE.removesuffix(".weight"))
        weights[TABLE] = table(places).detach().float().cpu()
    if options[SEGMENTS]:
        weights.setdefault("encoder.segments.weight", torch.zeros(1, model.spec.encoder.width))
    if options["model.bias"] and model.spec.head.outputs != "none":
        weights.setdefault("head.bias", torch.zeros(model.spec.classes))
    biased = {
        r"encoder.*norm": options["encoder.norm_bias"],
        r".*attention\.(query|key|value)": options.get("encoder.attention.bias"),
        r".*attention\.output": options.get("encoder.attention.bias") is True,
        r".*feed_forward\.(up|gate|down)": options.get("encoder.feed_forward.bias"),
        r"head\.transform\.linear": options.get("head.transform_bias", True),
        r"head\.transform\.norm": options.get("head.norm_bias", True),
    }
    for name in list(weights):
        if any(has and re.fullmatch(rf"{module}\.weight", name) for module, has in biased.items()):
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    return weights


def with_mask(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """There the mask is a symbol like any other. So it gets a row, and is never predicted."""
    if (mask := weights.pop("mask_embedding.weight", None)) is None:
        return weights
    rows = {"embedding.weight": mask, "head.weight": mask, "head.bias": torch.tensor([_NEVER])}
    return weights | {k: torch.cat([weights[k], row]) for k, row in rows.items() if k in weights}


def narrowest(tensors: Collection[Tensor]) -> torch.dtype:
    """The smallest type that holds every value exactly."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(tensor.to(dtype).float().equal(tensor) for tensor in tensors):
            return dtype
    return torch.float32
