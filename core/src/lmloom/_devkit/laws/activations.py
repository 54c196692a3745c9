"""The laws of whatever lies between the tokens and the hidden states: encoders and regularizers."""

import contextlib
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.model import Model
from lmloom._devkit.laws.causality import require_causal
from lmloom._devkit.laws.law import law, require, require_same
from lmloom._devkit.laws.models import ModelBench
from lmloom._devkit.laws.stand_ins import CONTEXT
from lmloom._errors import SpecError
from lmloom._interfaces.batch import Batch, Layout
from lmloom._interfaces.regularizer import collecting
from lmloom._training.acceleration import recomputing


@attrs.define
class ActivationBench(ModelBench):
    @property
    def is_causal(self) -> bool:
        return getattr(self.part, "direction", "causal") != "bidirectional"

    def with_prompts(self) -> dict[str, Any]:
        """The tables of a model that reads a prompt both ways, if the part leaves that open."""
        return {}

    def ids(self, model: Model, rows: int = 3, time: int = CONTEXT) -> Tensor:
        return torch.randint(model.tokenizer.size, (rows, time))

    @law(
        "masks, padding on the right, and means or norms over time",
        applies=lambda bench: bench.is_causal,
    )
    def causal(self) -> None:
        """Unless bidirectional, no output sees a later token outside its prompt, in either mode."""

        def outputs(ids: Tensor, training: bool, prefix: Tensor | None = None) -> Tensor:
            torch.manual_seed(0)
            model = self.model() if prefix is None else self.model(**self.with_prompts())
            return model.train(training).advance(ids, None, Layout(prefix=prefix))[0]

        require_causal(outputs, ids := self.ids(self.model()))
        # By way of a row with a longer prompt, statistics of the batch could bring a token back.
        prefix, changed = torch.tensor([1, 9, 5]), ids.clone()
        changed[0, 4:] = ids[0, 4:] == 0
        with contextlib.suppress(SpecError):  # It may refuse prompts that are read both ways.
            before, after = (outputs(each, True, prefix)[0, :4] for each in (ids, changed))
            story = "in training with prefixes of 1, 9 and 5, [time, feature] of the first row"
            require_same(f"{story} after changing its tokens from time 4", before, after)

    @law("dropout or noise that ignores `self.training`, and buffers that change in evaluation")
    def deterministic(self) -> None:
        """In evaluation, the same tokens give the same outputs."""
        model = self.model()
        ids = self.ids(model)
        require_same("a second pass", model.advance(ids)[0], model.advance(ids)[0])

    @law("statistics over the batch, and reshapes that mix up rows and time")
    def rows(self) -> None:
        """In evaluation, the other rows of a batch change nothing."""
        model = self.model()
        ids = self.ids(model)
        for row, together in enumerate(model.advance(ids)[0]):
            alone = model.advance(ids[row, None])[0][0]
            require_same(f"[time, feature] of row {row} in a batch of 3", alone, together)

    @law("`layout.real`, which is false at the padding")
    def padding(self) -> None:
        """In evaluation, padding changes nothing."""
        model = self.model()
        ids = self.ids(model, rows=1)
        for length in (5, 1):
            layout = Layout(real=torch.arange(CONTEXT)[None] < length)
            padded, alone = model.advance(ids, None, layout)[0], model.advance(ids[:, :length])[0]
            story = f"[time, feature] of {length} tokens padded to {CONTEXT}"
            require_same(story, alone[0], padded[0, :length])

    @law("the values given to `lmloom.report`, which should come from `layout.pick`")
    def penalties(self) -> None:
        """Padding changes no penalty that it reports."""

        def penalties(model: Model, batch: Batch) -> Tensor:
            with collecting() as reports:
                model.encode(batch)
            return torch.tensor([each.value.item() for each in reports if each.weight])

        self.require_blindness_to_padding("its penalties", penalties)

    @law("state in a global variable, a closure or a class, and not in the module or `layout.memo`")
    def recomputes(self) -> None:
        """With `train.recompute`, passes give the same gradients and leave the same state."""

        def after_three_passes(recompute: bool) -> dict[str, Tensor]:
            model = self.model().train()
            torch.manual_seed(0)
            with recomputing(model.encoder) if recompute else contextlib.nullcontext():
                for _ in range(3):
                    for batch in model.spec.objective.prepare(model, self.batch(model), 0.5):
                        model(batch, _prepared=True).mean.backward()
            own = {name: weight.grad for name, weight in model.named_parameters()}
            found = {f"the gradient of {k}": v for k, v in own.items() if v is not None}
            return found | dict(model.named_buffers())

        plain, twice = after_three_passes(False), after_three_passes(True)
        require(plain.keys() == twice.keys(), "other weights get a gradient")
        for name, expected in plain.items():
            if not torch.equal(expected, twice[name]):
                require_same(f"{name} after three passes", expected, twice[name])
