"""KL divergence from the data, and distillation."""

import functools

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_objectives.mle import MLE


@attrs.frozen
class KL(MLE):
    """KL divergence from the data, or with a `teacher`, from its distribution: distillation.

    From the data it differs from the cross-entropy by a constant, and trains exactly as `mle` does.
    From a teacher it is taken at the temperature and multiplied by its square. A student whose
    projection has a loss of its own uses that. A recurrent teacher starts afresh in each window.
    """

    teacher: lmloom.ModelName | None = lmloom.option(None, "A model with the same vocabulary.")
    temperature: float = lmloom.option(1.0, "Divides both models' logits.", above=0)
    label_weight: float = lmloom.option(0.0, "The true tokens' share.", at_least=0, at_most=1)
    reverse: bool = lmloom.option(False, "KL(student, teacher), which seeks a mode.")

    def __attrs_post_init__(self) -> None:
        if not self.teacher and (self.temperature != 1 or self.label_weight or self.reverse):
            raise ValueError("temperature, label_weight and reverse need a teacher")

    @functools.cached_property
    def _teacher(self) -> lmloom.Model | None:
        return lmloom.load(self.teacher, device="cpu") if self.teacher else None

    def set_up(self, model: lmloom.Network) -> None:
        if (teacher := self._teacher) and (reason := self._mismatch(teacher, model)):
            raise lmloom.LmloomError(f"objective.teacher: {self.teacher} {reason}")

    def _mismatch(self, teacher: lmloom.Model, student: lmloom.Network) -> str | None:
        theirs, ours = teacher.tokenizer, student.tokenizer
        reach, needed = teacher.spec.model.context, student.spec.model.context
        if (list(theirs.vocabulary), theirs.eos) != (list(ours.vocabulary), ours.eos):
            return (
                f"has another vocabulary: {theirs} with {theirs.size:,} symbols, where the student "
                f'has {ours} with {ours.size:,}. Set tokenizer.from = "{self.teacher}".'
            )
        if teacher.spec.objective.masked:
            return "is a masked model, which has no distribution of the next token"
        if reach < needed and not teacher.spec.encoder.recurrent:
            return f"has a context of {reach}. Set model.context to that or less, not {needed}."
        if self.reverse and any(m.spec.projection.has_own_loss for m in (teacher, student)):
            return "or the student is sparse, which the reverse divergence cannot take"
        return None

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        if not (teacher := self._teacher):
            return super().loss(model, batch)
        with torch.no_grad():
            known = batch.pick(teacher.to(model.device).encode(attrs.evolve(batch, carry=None)))

        @torch.no_grad()
        def advice(rows: slice) -> Tensor:
            logits = teacher.logits(known[rows]) / self.temperature
            return teacher.spec.projection.log_probs(logits).exp()

        hidden = batch.pick(model.encode(batch))
        divergence = functools.partial(self._divergence, model.spec.projection)
        total = (1 - self.label_weight) * model.loss(hidden, advice, divergence).total
        if self.label_weight:
            total += self.label_weight * model.loss(hidden, batch.pick(batch.targets)).total
        return lmloom.Loss(total, len(hidden))

    def _divergence(self, projection: lmloom.Projection, logits: Tensor, q: Tensor) -> Tensor:
        logits = logits / self.temperature
        if self.reverse:
            log_p, log_q = (
                projection.log_probs(logits),
                q.clamp(min=torch.finfo(q.dtype).tiny).log(),
            )
            divergence = (log_p.exp() * (log_p - log_q)).sum(-1)
        elif projection.has_own_loss:
            divergence = projection.loss(logits, q)
        else:
            divergence = projection.loss(logits, q) - torch.special.entr(q).sum(-1)
        return divergence * self.temperature**2
