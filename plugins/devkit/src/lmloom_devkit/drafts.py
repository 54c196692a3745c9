"""The laws of drafters."""

import copy
import numbers
from collections.abc import Iterator

import torch
from torch import Tensor

import lmloom
from lmloom_devkit.laws import Bench, law, require, require_same
from lmloom_devkit.models import add_noise
from lmloom_devkit.stand_ins import CONTEXT, TEXT, stand_ins

_COUNTS = (1, 3, 15)


class DrafterBench(Bench):
    part: lmloom.Drafter

    def model(self) -> lmloom.Model:
        model = lmloom.build(stand_ins(self.part.law_spec(), implied={})).eval()
        add_noise(model)
        return model

    def steps(self, model: lmloom.Model, text: str) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """A text that grows unevenly to beyond the context, each time with its hidden state."""
        ids = (model.tokenizer.bos, *model.tokenizer.encode(text))
        for end in (2, 3, 4, 8, 9, 11, CONTEXT, CONTEXT + 1, 2 * CONTEXT + 3):
            before = torch.tensor([ids[: end - 1][-CONTEXT:]])
            yield ids[:end], model.advance(before)[0][0, -1]

    @law("slices near the text's start and end, and what it returns if it has no guess")
    @torch.no_grad()
    def guesses(self) -> None:
        """A draft is at most `count` ids of the vocabulary, however short or long the text is."""
        model = self.model()
        for count in _COUNTS:
            drafter = self.part.start(model)
            for ids, hidden in self.steps(model, TEXT):
                found = _listed(drafter.draft(model, ids, hidden, count))
                story = f"asked for {count} after {len(ids)} tokens, it drafts {found}"
                are_ids = (isinstance(i, numbers.Integral) for i in found)
                require(len(found) <= count and all(are_ids), story)
                require(all(0 <= symbol < model.tokenizer.size for symbol in found), story)

    @law(
        "whatever it remembers, which belongs to what `start` returns, and must drop a wrong guess"
    )
    @torch.no_grad()
    def memory(self) -> None:
        """A draft depends on its own text alone, and not on earlier drafts or on other texts."""
        model, unused = self.model(), copy.deepcopy(self.part)
        texts = TEXT, TEXT[::-1]
        drafters = [self.part.start(model) for _ in texts]
        for calls in zip(*(self.steps(model, text) for text in texts), strict=True):
            for drafter, (ids, hidden) in zip(drafters, calls, strict=True):
                found = _listed(drafter.draft(model, ids, hidden, 3))
                fresh = _listed(copy.deepcopy(unused).start(model).draft(model, ids, hidden, 3))
                story = f"after {len(ids)} tokens it drafts {found}, and a new one drafts {fresh}"
                require(found == fresh, story)

    @law("operations in place, and random numbers, which need a generator of its own")
    @torch.no_grad()
    def harmless(self) -> None:
        """It changes neither the model nor the hidden state, and leaves torch's draws alone."""
        model = self.model()
        weights, draws = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        drafter = self.part.start(model)
        for ids, hidden in self.steps(model, TEXT):
            drafter.draft(model, ids, given := hidden.clone(), 3)
            require_same("the hidden state after a draft", hidden, given, 0)
        require(draws.equal(torch.get_rng_state()), "it draws from torch's own generator")
        for name, weight in model.state_dict().items():
            require_same(f"{name} after some drafts", weights[name], weight, 0)


def _listed(draft: object) -> list[int]:
    return draft.tolist() if isinstance(draft, Tensor) else [*draft]  # type: ignore[misc]
