"""The laws of heads."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch

from lmloom._api.model import Model
from lmloom._data.default_parts import chat_template
from lmloom._devkit.laws.law import law, require, require_same
from lmloom._devkit.laws.models import ModelBench
from lmloom._devkit.laws.stand_ins import CONTEXT, Answered, Numbered, NumberedWords, data_of
from lmloom._interfaces.data import Example
from lmloom._interfaces.head import Framing, Head, Row
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog

_READERS: dict[str, Any] = {"labels": Numbered, "tags": NumberedWords, "tokens": Answered}


@attrs.define
class HeadBench(ModelBench):
    part: Head

    def surroundings(self) -> dict[str, Any]:
        head = self.part
        return data_of(_READERS.get(head.takes, Numbered)) | {
            "encoder": {"direction": "bidirectional" if head.judges else "causal"},
            "objective": {"outputs": [head.outputs]},
            "optimizer": {"lr": 0.02},
            "task": None,
        }

    def implied(self) -> Mapping[str, Any]:
        """The stand-ins do what the default objective and task would, and need no plugin."""
        return {key: table for key, table in self.part.implies.items() if table != "default"}

    def laws_apply(self) -> bool:
        return self.part.size(1) > 0  # A head with no outputs is never trained.

    def _rows(self, model: Model, example: Example, causal: bool) -> list[Row]:
        head, tokenizer = model.spec.head, model.tokenizer
        texts = head.texts(example)
        require(texts is not None, f"`texts` refuses {example}")
        template = chat_template() if catalog().matches("chat_template", DEFAULT) else None
        framing = Framing(tokenizer=tokenizer, context=CONTEXT, causal=causal, template=template)
        return list(head.rows(example, [tokenizer.encode(text) for text in texts or ()], framing))

    @law("`rows`, and how it cuts a text that is longer than `framing.context`")
    def rows(self) -> None:
        """Rows fit the context however long a text is, and have one target for each place."""
        model = self.model()
        first = next(model.examples())
        for times, causal in ((1, False), (40, False), (40, True)):
            example = attrs.evolve(first, texts=[text * times for text in first.texts])
            for row in self._rows(model, example, causal):
                places, story = [*row.places], f"a row for texts of {len(example.texts[0])} letters"
                require(len(row.ids) <= CONTEXT, f"{story} has {len(row.ids)} ids, not {CONTEXT}")
                in_order = places == sorted({*places} & {*range(len(row.ids))})
                require(in_order, f"{story} has {len(row.ids)} ids, and the places {places}")
                counts = f"{len(places)} places and {len(row.targets)} targets"
                require(len(places) == len(row.targets), f"{story} has {counts}")

    @law("`texts` and `rows`", applies=lambda bench: bench.part.takes != "tokens")
    def blind(self) -> None:
        """An example has the same inputs with its targets as without, so none can be read off."""
        model = self.model()
        example = next(model.examples())
        known, unknown = (
            [(list(row.ids), list(row.places)) for row in self._rows(model, each, False)]
            for each in (example, attrs.evolve(example, targets=()))
        )
        require(known == unknown, f"its ids and places are {known}, and in `predict` {unknown}")

    @law("`pool`, which has to leave out what `batch.real_mask` does not mark")
    def padding(self) -> None:
        """An example's outputs are the same alone as beside a longer one."""
        model = self.model()
        short = attrs.evolve(first := next(model.examples()), texts=[t[:1] for t in first.texts])
        alone, beside = (
            model.logits((batch := model.batch(examples)).pick(model.encode(batch)))
            for examples in ([short], [short, first])
        )
        require_same("the outputs of a short example", alone, beside[: len(alone)])

    @law("`loss`, which gives a value for each row, and shapes that broadcast by accident")
    def sums(self) -> None:
        """The loss of a batch is the sum of its examples' own."""
        model = self.model()
        batch = self.batch(model)
        totals = [model(rows, _prepared=True).total for rows in batch.split(1)]
        story = "the batch's total, beside the sum over its rows"
        require_same(story, torch.stack(totals).sum(), model(batch, _prepared=True).total)

    @law("the sign of the loss, `targets`, and the `places` of the rows")
    def learns(self) -> None:
        """In 100 steps on four short examples, its held-out loss improves by a tenth."""
        self.require_learning()
