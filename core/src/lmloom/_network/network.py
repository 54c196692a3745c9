"""The locally normalised model: p(next symbol | context) = projection(E · enc(context))."""

import contextlib
from collections.abc import Iterator

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch, Layout, Loss
from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.optimizer import Role, Weight
from lmloom._interfaces.regularizer import having
from lmloom._interfaces.reports import listening, penalised
from lmloom._interfaces.state import State
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._network.chunks import HeadFunction, chunked_loss, row_chunks
from lmloom._network.ends import Head, build_embedding, reinitialise
from lmloom._network.sites import SiteBuilder
from lmloom._spec.schema import Spec


class Network(nn.Module):
    """A model as objectives see it. `spec` holds its parts, and these attributes their modules."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        site = SiteBuilder(spec.regularizer)
        self.embedding = build_embedding(spec)
        before = Blueprint(
            width=self.embedding.embedding_dim,
            context=spec.model.context,
            vocab_size=spec.tokenizer.size,
            site=site,
        )
        after = attrs.evolve(before, width=spec.encoder.output_width)
        self.embedding_site = site("embedding", before.width)
        self.encoder = spec.encoder.build(before)
        self.output_site = site("output", after.width)
        self.head = Head(after.vocab_size, after.width, spec.model)
        self.projection = spec.projection.build(after)
        self.objective = spec.objective.build(after)
        site.refuse_unknown_sites()
        _refuse_if_unnormalised(spec)
        reinitialise(self, spec.model)

    def forward(self, batch: Batch) -> Loss:
        """The objective's loss. In training mode it includes the penalties that modules report."""
        with listening() as reports:
            total, terms = self.spec.objective.loss(self, batch)
        return Loss(penalised(total, reports, terms) if self.training else total, terms)

    def encode(self, batch: Batch) -> Tensor:
        """The hidden state at each position of a batch: [batch, time, width]."""
        hidden, state = self.advance(batch.ids, batch.carry and batch.carry.before, batch.layout)
        if batch.carry:
            batch.carry.after = state
        return hidden

    def advance(
        self, ids: Tensor, state: State = None, layout: Layout | None = None
    ) -> tuple[Tensor, State]:
        """Encode `ids`, [batch, time], which follow the text that `state` stands for."""
        layout, context = layout or Layout(), self.spec.model.context
        if ids.shape[1] > context and not self.spec.encoder.recurrent:
            raise LmloomError(f"{ids.shape[1]} tokens do not fit in model.context = {context}")
        inputs = self.embedding_site(self.embedding(ids), layout)
        outputs, state = self.encoder(inputs, layout, state)
        return self.output_site(outputs, layout), state

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] to [rows, vocabulary], whole. For many rows, use the methods below."""
        return self._logits(hidden, lambda h: F.linear(h, self.output_matrix, self.head.bias))

    def log_probs(self, hidden: Tensor) -> Tensor:
        """The distribution of the next symbol after each hidden state, [..., width], whole."""
        logits = self.logits(hidden.reshape(-1, hidden.shape[-1]))
        return self.spec.projection.log_probs(logits.unflatten(0, hidden.shape[:-1] or (1,)))

    def token_log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The log-probability of each row's target, [rows], in chunks and differentiable."""

        def chunk(part: Tensor, targets: Tensor) -> Tensor:
            with listening(pass_on=len(part) / max(len(hidden), 1)):
                return self.log_probs(part).gather(-1, targets[:, None])[:, 0]

        pairs = [(hidden[rows], targets[rows]) for rows in row_chunks(hidden, self.tokenizer.size)]
        if len(pairs) > 1 and torch.is_grad_enabled():
            return torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs])
        return torch.cat([chunk(*pair) for pair in pairs])

    def loss(self, hidden: Tensor, targets: Tensor) -> Loss:
        """The projection's loss on `hidden`, [rows, width], in chunks; regularised in training."""

        def chunk(hidden: Tensor, head: HeadFunction, rows: slice) -> Tensor:
            with listening() as reports:
                total = self._summed_loss(self._logits(hidden, head), targets[rows])
            return penalised(total, reports, len(hidden)) if self.training else total

        own = self.projection.parameters() if self.projection else ()
        others = [parameter for parameter in own if parameter.requires_grad]
        total = chunked_loss(chunk, hidden, self.output_matrix, self.head.bias, others)
        return Loss(total, len(hidden))

    def _logits(self, hidden: Tensor, head: HeadFunction) -> Tensor:
        logits: Tensor = head(hidden) if self.projection is None else self.projection(hidden, head)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        projection = self.spec.projection
        regularizers = self.spec.regularizer if self.training else ()
        for regularizer in regularizers:
            targets = regularizer.retarget(targets, logits.shape[-1])
        total = projection.loss(logits, targets).sum()
        for regularizer in having("logit_penalty", regularizers):
            total = total + regularizer.logit_penalty(logits).sum()
        for regularizer in having("prediction_penalty", regularizers):
            total = total + regularizer.prediction_penalty(projection.log_probs(logits)).sum()
        return total

    @property
    def tokenizer(self) -> Tokenizer:
        return self.spec.tokenizer

    @property
    def output_matrix(self) -> Tensor:
        """E, [vocabulary, width]."""
        return self.embedding.weight if self.head.weight is None else self.head.weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def weights(self) -> list[Weight]:
        """Each trainable parameter once, with its role."""
        tables = (module for module in self.modules() if isinstance(module, nn.Embedding))
        roles: dict[Tensor, Role] = {table.weight: "embedding" for table in tables}
        roles[self.output_matrix] = "output"
        return [
            Weight(name, p, roles.get(p, "hidden" if p.ndim > 1 else "vector"))
            for name, p in self.named_parameters()
            if p.requires_grad
        ]


def _refuse_if_unnormalised(spec: Spec) -> None:
    """A projection that forgets its logarithm would train, and report wonderful figures."""
    logits = torch.linspace(-1, 1, spec.tokenizer.size)[None]
    if abs((total := spec.projection.log_probs(logits).exp().sum().item()) - 1) > 1e-3:
        raise LmloomError(
            f"{type(spec.projection).__name__}.log_probs must give log-probabilities, but their "
            f"exponentials sum to {total:g}"
        )


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, after which the model is as its owner had it."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
