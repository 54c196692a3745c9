"""How far back a model looks.

A recurrent model sees everything before a token. Any other sees a window of `context` tokens.
When a text outgrows it, scoring and generation both move the window on by half its length.
"""

import contextlib
from collections.abc import Iterator

import torch

from lmloom._data.windows import SlidingWindows
from lmloom._errors import LmloomError
from lmloom._model.network import Network, inference


def refuse_if_labelled(model: Network) -> None:
    if model.spec.head.judges:
        raise LmloomError(
            f"this model predicts {model.spec.head.outputs}, not text. Use `predict`."
        )


@contextlib.contextmanager
def generating(model: Network) -> Iterator[None]:
    """A cache outlives the caller's `inference_mode`, and is changed in place."""
    with torch.inference_mode(False), inference(model):
        yield


def batch_tokens(model: Network) -> int:
    """On a CPU, few enough that a layer's temporaries reuse their memory."""
    on_cpu = min(2**19 // model.spec.encoder.width + 1, 2048)
    return on_cpu if model.device.type == "cpu" else 32_768


def half_window(model: Network) -> int:
    return max(model.spec.model.context // 2, 1)


def sliding_windows(
    model: Network, stride: int | None = None, context: int | None = None
) -> SlidingWindows:
    """By default the model's whole reach, in windows that do not overlap."""
    trained, size, bos = model.spec.model.context, batch_tokens(model), model.tokenizer.bos
    for name, value in (("stride", stride), ("context", context)):
        if value is not None and value < 1:
            raise LmloomError(f"the {name} must be at least 1, got {value}")
    if model.spec.encoder.recurrent and context is None:
        return SlidingWindows(context=size, stride=size, carry=True, bos=bos, batch_tokens=size)
    context = context or trained
    if context > trained and not (model.spec.encoder.recurrent or model.spec.encoder.extrapolates):
        raise LmloomError(
            f"a context of {context} is longer than this model's {trained} tokens, and its "
            "encoder does not extrapolate, as one with rotary or ALiBi positions would"
        )
    context = model.spec.targets_in(context)
    if (stride or 1) > context:
        raise LmloomError(f"a stride of {stride or 1} would skip tokens: a window scores {context}")
    return SlidingWindows(
        context=context, stride=stride or context, carry=False, bos=bos, batch_tokens=size
    )
