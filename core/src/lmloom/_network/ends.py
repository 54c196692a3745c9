"""The two ends of a model, which the core owns: symbols to vectors, and vectors to logits."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._spec.schema import ModelOptions, Spec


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


def build_embedding(spec: Spec) -> nn.Embedding | OneHot:
    size, encoder, tie = spec.tokenizer.size, spec.encoder, spec.model.tie
    one_hot = spec.model.embedding == "one-hot"
    width = size if one_hot else encoder.width
    if tie and width != encoder.output_width:
        raise LmloomError(
            f"model.tie: the {spec.model.embedding} embedding has width {width}, but the encoder's "
            f"outputs have {encoder.output_width}. Make them equal, or set model.tie = false."
        )
    if one_hot and (encoder.any_input_width or encoder.width == size):
        return OneHot(size)
    # Other encoders need a matrix to bring one-hot inputs to their width, which is this table.
    embedding = nn.Embedding(size, encoder.width)
    # A tied table must start small, or each symbol begins by predicting itself.
    nn.init.normal_(embedding.weight, std=0.6 / math.sqrt(width) if tie else 0.3)
    return embedding


def build_mask(spec: Spec, width: int) -> nn.Embedding | None:
    """The vector of a mask that is no symbol. It is apart, so a tied matrix has no row for it."""
    if not spec.objective.masked or spec.tokenizer.mask < spec.tokenizer.size:
        return None
    mask = nn.Embedding(1, width)
    nn.init.normal_(mask.weight, std=0.1)
    return mask


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
}


class Head(nn.Module):
    """The output layer. A tied one has no matrix of its own, so there is one copy to save."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        options, size, width = spec.head, spec.classes, spec.encoder.output_width
        self.transform = nn.Sequential()
        self.weight = self.bias = None
        if options.outputs == "none":
            return
        if options.outputs in ("labels", "tags") and not options.labels:
            raise LmloomError("head.labels: give them, or [data] to find them in")
        if activation := _ACTIVATIONS.get(options.transform):
            self.transform.add_module("linear", nn.Linear(width, width))
            self.transform.add_module("activation", activation())
        if options.norm:
            self.transform.add_module("norm", nn.LayerNorm(width, options.norm_eps))
        if not spec.model.tie:
            self.weight = nn.init.zeros_(nn.Parameter(torch.empty(size, width)))
        if self.weight is not None and options.judges:
            # At the low rates of fine-tuning, zeros would long keep all gradient from the encoder.
            nn.init.normal_(self.weight, std=0.6 / math.sqrt(width))
        if spec.model.bias:
            self.bias = nn.Parameter(torch.zeros(size))

    def bound(self, norm: float) -> float:
        """The longest output of `transform` for inputs up to `norm`. No activation lengthens."""
        for step in self.transform:
            if isinstance(step, nn.Linear):
                stretch = torch.linalg.matrix_norm(step.weight, 2).item()
                norm = stretch * norm + step.bias.norm().item()
            elif isinstance(step, nn.LayerNorm):
                longest = math.sqrt(len(step.weight)) * step.weight.abs().max().item()
                norm = longest + step.bias.norm().item()
        return norm

    @torch.no_grad()
    def start_as_unigram(self, frequencies: Sequence[int]) -> None:
        """Spare training the steps that it would spend on learning how common each symbol is."""
        if self.bias is not None:
            log_counts = torch.tensor(frequencies).log1p()
            self.bias.copy_(log_counts - log_counts.mean())


def reinitialise(model: nn.Module, options: ModelOptions) -> None:
    """Draw every matrix again, if the spec asks for one scheme throughout."""
    scale, bound = options.init_scale, options.init_scale * math.sqrt(3)
    schemes: dict[str, Callable[[Tensor], Tensor]] = {
        "normal": lambda matrix: nn.init.normal_(matrix, std=scale),
        "uniform": lambda matrix: nn.init.uniform_(matrix, -bound, bound),
        "xavier": nn.init.xavier_uniform_,
        "kaiming": nn.init.kaiming_normal_,
        "orthogonal": nn.init.orthogonal_,
    }
    if draw := schemes.get(options.init):
        for parameter in model.parameters():
            if parameter.ndim > 1:
                draw(parameter)
