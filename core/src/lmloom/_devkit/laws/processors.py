"""The laws of processors."""

import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from lmloom._api.building import build
from lmloom._devkit.laws.law import law, listed, require, require_same
from lmloom._devkit.laws.parts import Bench
from lmloom._devkit.laws.stand_ins import stand_ins
from lmloom._inference.decoding import Hypothesis, Processor

Adjust = Callable[[Tensor, Sequence[Hypothesis]], Tensor]


@attrs.define
class ProcessorBench(Bench):
    part: Processor

    def calls(self) -> Iterator[tuple[Adjust, Tensor, list[Hypothesis]]]:
        """Each method with its arguments, at three steps. The first prompt is empty."""
        model = build(stand_ins())
        for prompts in ([""] * 3, ["abab", "the ", "aaaa"]):
            frontier = model.frontier(prompts, max_tokens=4)
            for ids in (b"abc", b"bba", b"abc"):
                logits = 3 * torch.randn_like(frontier.log_probs())
                sparse = logits.masked_fill(logits < 0, -math.inf).log_softmax(-1)
                yield self.part.adjust_logits, logits, frontier.live
                yield self.part.adjust_log_probs, sparse, frontier.live
                frontier.advance(frontier.extend(range(3), ids))

    @law("products of 0 and -inf, which entmax gives, and a cut that can take every token")
    def distribution(self) -> None:
        """It keeps the shape, gives no nan or +inf, and leaves some token possible."""
        for adjust, scores, live in self.calls():
            found, name = adjust(scores.clone(), live), adjust.__name__
            require(found.shape == scores.shape, f"{name} gives the shape {[*found.shape]}")
            best = found.amax(-1)
            require(
                best.isfinite().all(), f"after {name}, the rows' best scores are {listed(best)}"
            )

    @law("statistics over all rows, and whatever it remembers from one call to the next")
    def rows(self) -> None:
        """A row depends on its own scores and hypothesis alone."""
        for adjust, scores, live in self.calls():
            for row, together in enumerate(adjust(scores.clone(), live)):
                alone = adjust(scores[row, None].clone(), [live[row]])[0]
                require_same(f"{adjust.__name__} of row {row} among 3", alone, together)
