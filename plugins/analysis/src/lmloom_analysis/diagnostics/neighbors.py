"""The symbols nearest to a symbol or to a context, by cosine similarity."""

from collections.abc import Mapping
from typing import Any, Literal

import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import lmloom
from lmloom_analysis import plots
from lmloom_analysis.diagnostics.texts import refuse_unless_positive, refuse_unless_writer


def neighbors(
    model: lmloom.Model,
    symbol: str | None = None,
    *,
    given: str | None = None,
    top: int = 10,
    space: Literal["input", "output"] | None = None,
) -> dict[str, Any]:
    """The `neighbors` of one `symbol`, or of the vector of a `given` context, even an empty one.

    The `space` is that of the output matrix, where contexts lie too, or that of the embedding.
    """
    refuse_unless_positive(top=top)
    tokens, tokenizer = model.spec.head.outputs == "tokens", model.tokenizer
    space = space or ("output" if tokens else "input")
    if symbol is not None and given is not None:
        raise lmloom.LmloomError("give a symbol or a context, not both")
    if space == "output" and not tokens:
        raise lmloom.LmloomError("this model's outputs are not symbols. Use the input space.")
    with lmloom.inference(model):
        matrix = model.output_matrix if space == "output" else _input_matrix(model)
        own = None if symbol is None else _id_of(tokenizer, symbol)
        if own is None:
            refuse_unless_writer(model, "a context's vector")
            if space == "input":
                raise lmloom.LmloomError("a context lies in the output space")
            hidden = model.encodings(given or "", last=True).to(model.device)
        vector = model.head.transform(hidden) if own is None else matrix[own]
        similarities = F.normalize(matrix, dim=1) @ F.normalize(vector, dim=0)
    nearest = [
        i
        for i in similarities.argsort(descending=True, stable=True)[: top + 1].tolist()
        if i != own
    ]
    return {
        "query": given or "" if own is None else tokenizer.spelling(own),
        "space": space,
        "neighbors": [
            {"id": i, "text": tokenizer.spelling(i), "similarity": similarities[i].item()}
            for i in nearest[:top]
        ],
    }


def _id_of(tokenizer: lmloom.Tokenizer, symbol: str) -> int:
    """As typed or, failing that, after the space that most words have."""
    for ids in map(tokenizer.encode, (symbol, f" {symbol}")):
        if symbol and len(ids) == 1 and ids[0] != tokenizer.unknown:
            return ids[0]
    pieces = [tokenizer.spelling(i) for i in tokenizer.encode(symbol)]
    raise lmloom.LmloomError(
        f"{symbol!r} is no single symbol, but {pieces}. Name one symbol, or give it as a context."
    )


def plot(data: Mapping[str, Any]) -> Figure:
    rows = [(repr(each["text"]), {"mean": each["similarity"]}) for each in data["neighbors"]]
    return plots.dots((f"cosine similarity to {data['query']!r}", rows))


def _input_matrix(model: lmloom.Model) -> Tensor:
    if not isinstance(matrix := getattr(model.embedding, "weight", None), Tensor):
        raise lmloom.LmloomError("this embedding has no `weight`, with a vector for each symbol")
    return matrix
