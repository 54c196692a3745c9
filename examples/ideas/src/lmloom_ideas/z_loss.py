from collections.abc import Iterable

import attrs
from torch import Tensor

import lmloom
from lmloom_ideas.mixture import Mixture


@attrs.frozen
class ZLoss(lmloom.Regularizer):
    """Penalises (ln Z)², where Z is the softmax's normaliser, so that the logits do not drift.

    After Chowdhery et al. 2022, "PaLM: Scaling Language Modeling with Pathways".
    """

    strength: float = lmloom.option(1e-4, "The penalty's weight.", at_least=0)

    def logit_penalty(self, logits: Tensor) -> Tensor:
        return self.strength * logits.logsumexp(-1).square()

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if isinstance(spec.projection, Mixture):
            yield "a mixture's logits are already normalised, so z-loss would do nothing"
