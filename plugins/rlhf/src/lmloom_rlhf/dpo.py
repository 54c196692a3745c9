"""Direct preference optimisation."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

import attrs
from torch import Tensor

import lmloom
from lmloom_rlhf.comparison import Comparison
from lmloom_rlhf.policy import FULL_PRECISION, Reference, spread, unfit_policy, without_noise

_GROUP = 256  # examples between two moves of the progress bar

_REFERENCES = weakref.WeakKeyDictionary[lmloom.Network, Reference]()
_IN_TRAINING = weakref.WeakSet[lmloom.Network]()


@attrs.frozen
class DPO(Comparison):
    """The Bradley-Terry loss on the implicit reward, beta ln(p(answer) / p_start(answer)).

    In training, the starting model scores each answer once and is then let go. Dropout stays off,
    so the loss starts at ln 2.
    """

    implies = {"task": "reward", **FULL_PRECISION}  # noqa: RUF012

    beta: float = lmloom.option(0.1, "Higher stays nearer to the starting model.", above=0)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        yield from unfit_policy(spec)

    def set_up(self, model: lmloom.Network) -> None:
        _IN_TRAINING.add(model)

    def annotate(
        self, model: lmloom.Network, examples: Sequence[lmloom.Example]
    ) -> Iterator[Tensor]:
        if model not in _REFERENCES:
            _REFERENCES[model] = Reference(model)
        for first in range(0, len(examples), _GROUP):
            group = examples[first : first + _GROUP]
            with _REFERENCES[model].of(model) as start:
                found = start.answer_log_probs(group)
            for example, log_probs in zip(group, found, strict=True):
                if not log_probs.isfinite().all():
                    raise lmloom.LmloomError(
                        f"{example.place()}: the starting model gives an answer probability 0"
                    )
                yield log_probs

    def rewards(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        if model in _IN_TRAINING:  # Its examples have all been annotated by now.
            _IN_TRAINING.remove(model)
            _REFERENCES.pop(model, None)
        with without_noise(model):
            log_probs = self.token_log_probs(model, batch)
        return self.beta * (spread(batch, log_probs) - batch.extras["notes"]).sum(1)
