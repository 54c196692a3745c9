"""The laws of projections."""

from collections.abc import Callable, Iterator
from unittest import mock

import attrs
import torch
from torch import Tensor

from lmloom._devkit.laws.law import law, listed, require, require_same
from lmloom._devkit.laws.models import ModelBench
from lmloom._interfaces.projection import Projection

CLASSES = 129  # as many as the stand-in tokenizer has


@attrs.define
class ProjectionBench(ModelBench):
    part: Projection

    def _logits(self) -> Iterator[Tensor]:
        """Ties, with which every model starts, then values as large as training can make them."""
        for scale in (0, 1, 10, 100):
            yield scale * torch.randn(4, CLASSES) + 0.0

    def _targets(self, logits: Tensor) -> list[Tensor]:
        """Ids and distributions that even a sparse projection finds possible."""
        p = self.part.log_probs(logits.detach().clone()).exp()
        return [p.argmax(-1), p]

    @law("the normalising sum, the logarithm, and overflow: subtract the largest logit before exp")
    def simplex(self) -> None:
        """`log_probs` are the logarithms of probabilities that sum to 1."""
        for logits in self._logits():
            for row, p in zip(logits, self.part.log_probs(logits.clone()).exp(), strict=True):
                story = f"logits {listed(row)} give probabilities {listed(p)}"
                require((p.sum() - 1).abs() < 1e-3, f"{story}, which sum to {p.sum():.4g}")

    @law("a sum, max or mean that lacks `dim=-1`")
    def rows(self) -> None:
        """Each row's result depends on that row alone."""
        model, logits = self.model(), torch.randn(4, CLASSES) * torch.arange(1, 5)[:, None]
        hidden, ids = torch.randn(4, model.output_matrix.shape[1]), self._targets(logits)[0]
        functions: dict[str, Callable[[list[int]], Tensor]] = {
            "log_probs": lambda rows: self.part.log_probs(logits[rows].clone()),
            "loss": lambda rows: self.part.loss(logits[rows].clone(), ids[rows]),
            "the module's logits": lambda rows: model.logits(hidden[rows]),
        }
        for name, function in functions.items():
            alone = torch.cat([function([row]) for row in range(4)])
            require_same(
                f"{name} of 4 rows together, beside each alone", alone, function([0, 1, 2, 3])
            )

    @law("`dim=1`, `view` and indexing that assume two dimensions")
    def shapes(self) -> None:
        """Logits may have any leading shape, even an empty one."""
        for shape in ((2, 3), (), (1,), (0,)):
            logits = torch.randn(6, CLASSES)
            ids, rows = self._targets(logits)[0], torch.Size(shape).numel()
            story, shaped = (
                f"for logits of {[*shape, CLASSES]}",
                logits[:rows].view(*shape, CLASSES),
            )
            flat = self.part.log_probs(logits.clone())[:rows].view(shaped.shape)
            require_same(f"log_probs {story}", flat, self.part.log_probs(shaped.clone()))
            flat = self.part.loss(logits.clone(), ids)[:rows].view(shape)
            require_same(
                f"loss {story}", flat, self.part.loss(shaped.clone(), ids[:rows].view(shape))
            )

    @law("log, sqrt or division at 0. Mask the input too: `where` passes on a NaN gradient")
    def finite_gradients(self) -> None:
        """The loss and the possible symbols' log-probabilities have finite gradients."""
        for logits in self._logits():
            logits.requires_grad_()
            log_probs = self.part.log_probs(logits.clone())
            results = [self.part.loss(logits.clone(), q) for q in self._targets(logits)]
            for result in [*results, log_probs[log_probs > -30]]:
                (gradient,) = torch.autograd.grad(result.sum(), logits)
                for row, slopes in zip(logits, gradient, strict=True):
                    story = f"at logits {listed(row)} the gradient is {listed(slopes)}"
                    require(slopes.isfinite().all(), story)

    @law("a hand-written `backward`, `detach`, and casts to float32")
    def gradcheck(self) -> None:
        """In float64, the gradients agree with finite differences."""
        logits, step = torch.randn(3, CLASSES, dtype=torch.float64, requires_grad=True), 1e-6
        (ids, p), mix = self._targets(logits), torch.randn_like(logits)
        even = p.sign() / p.sign().sum(-1, keepdim=True)
        functions: dict[str, Callable[[Tensor], Tensor]] = {
            "a mix of the probabilities": lambda z: (self.part.log_probs(z).exp() * mix).sum(-1),
            "the loss against ids": lambda z: self.part.loss(z, ids),
            "the loss against distributions": lambda z: self.part.loss(z, even),
        }
        for name, function in functions.items():
            (gradient,) = torch.autograd.grad(function(logits.clone()).sum(), logits)
            nudges = step * torch.eye(CLASSES, dtype=logits.dtype)
            with torch.no_grad():
                slopes = [
                    (function(logits + n) - function(logits - n)) / (2 * step) for n in nudges
                ]
            story = f"[row, logit] of the gradient of {name}, beside its slope"
            require_same(story, torch.stack(slopes, -1), gradient)

    @law("`log_odds_bound`")
    def bound(self) -> None:
        """No two symbols' probabilities lie further apart than `log_odds_bound` claims."""
        for logits in self._logits():
            row, log_probs = logits[0], self.part.log_probs(logits.clone())[0]
            bounds = self.part.log_odds_bound((row - row.min()).abs())
            odds = log_probs - log_probs[row.argmin()]
            story = f"logits {listed(row)} give log-odds {listed(odds)} against the lowest"
            require(~(odds > bounds * 1.001 + 1e-4).any(), f"{story}, above {listed(bounds)}")

    @law("the module: it must reach the output matrix through `head` alone, and keep rows apart")
    def chunks(self) -> None:
        """The loss in chunks has the plain loss's value, and its gradient for every parameter."""
        model = self.model(model={"bias": True})
        batch = self.batch(model)
        targets = model.log_probs(batch.pick(model.encode(batch))).argmax(-1)

        def results(size: int) -> dict[str, Tensor]:
            chunks = [slice(start, start + size) for start in range(0, len(targets), size)]
            with mock.patch.object(model, "_chunks", return_value=chunks):
                loss = model.loss(batch.pick(model.encode(batch)), targets).total
            names, weights = zip(*((w.name, w.parameter) for w in model.weights()), strict=True)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            return {"the loss": loss} | {
                f"the gradient of {name}": each for name, each in zip(names, gradients, strict=True)
            }

        plain, chunked = results(len(targets)), results(7)
        for name in plain:
            require_same(f"{name} in chunks of 7 rows", plain[name], chunked[name])
