"""The laws of whatever lies between the tokens and the hidden states: encoders and regularizers."""

import attrs
import torch
from torch import Tensor

from lmloom._interfaces.batch import Batch, Layout
from lmloom._interfaces.reports import listening
from lmloom._laws.law import law, require_same
from lmloom._laws.models import ModelBench
from lmloom._laws.stand_ins import CONTEXT
from lmloom._model import Model


@attrs.define
class ActivationBench(ModelBench):
    @property
    def is_causal(self) -> bool:
        return getattr(self.part, "direction", "causal") != "bidirectional"

    def ids(self, model: Model, rows: int = 3, time: int = CONTEXT) -> Tensor:
        return torch.randint(model.tokenizer.size, (rows, time))

    @law(
        "masks, padding on the right, and means or norms over time",
        applies=lambda bench: bench.is_causal,
    )
    def causal(self) -> None:
        """Unless bidirectional, no output in running text sees a later token, in either mode."""

        def outputs(ids: Tensor, training: bool) -> Tensor:
            torch.manual_seed(0)
            return self.model().train(training).advance(ids)[0]

        ids = self.ids(self.model())
        for mode, training in (("evaluation", False), ("training", True)):
            before = outputs(ids, training)
            for t in (CONTEXT - 1, 5, 1):
                changed = torch.cat([ids[:, :t], (ids[:, t:] == 0).long()], dim=1)
                story = f"in {mode}, [row, time, feature] after changing the tokens from time {t}"
                require_same(story, before[:, :t], outputs(changed, training)[:, :t])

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
            with listening() as reports:
                model.encode(batch)
            return torch.tensor([each.value.item() for each in reports if each.weight])

        self.require_blindness_to_padding("its penalties", penalties)
