from collections.abc import Callable

import attrs
import torch
from torch import Tensor, nn

import lmloom


@attrs.frozen
class Mixture(lmloom.Projection):
    """A weighted mean of softmaxes, whose log-probabilities can have a rank above the width.

    After Yang et al. 2018, "Breaking the Softmax Bottleneck".
    """

    components: int = lmloom.option(3, "Softmaxes to mix.", at_least=1)

    def log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Mixer(blueprint.width, self.components)


class Mixer(nn.Module):
    def __init__(self, width: int, components: int) -> None:
        super().__init__()
        self.prior = nn.Linear(width, components)
        self.views = nn.Linear(width, components * width)

    def forward(self, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        prior = self.prior(hidden).log_softmax(-1)  # [rows, components]
        views = self.views(hidden).tanh().unflatten(-1, (-1, hidden.size(-1)))
        each = head(views).log_softmax(-1)  # [rows, components, vocabulary]
        return torch.logsumexp(prior[..., None] + each, dim=-2)
