"""Curriculum learning by competence (Platanios et al. 2019), with length for difficulty."""

import math
from collections.abc import Callable, Iterable

import attrs
import numpy as np

import lmloom


@attrs.frozen
class Curriculum(lmloom.Loader):
    """Draws from the shortest texts at first, and admits longer ones as the run goes on."""

    start: float = lmloom.option(0.1, "The share that is admitted at first.", above=0, at_most=1)
    ramp: float = lmloom.option(0.7, "The share of the run until all are.", above=0, at_most=1)

    def build(
        self, dataset: lmloom.Dataset, rows: int, steps: int, seed: int
    ) -> Callable[[int], lmloom.Batch]:
        by_length = np.argsort(dataset.lengths, kind="stable")

        def batch(step: int) -> lmloom.Batch:
            competence = self.start + (1 - self.start) * min(step / (self.ramp * steps), 1)
            admitted = by_length[: math.ceil(competence * len(dataset))]
            return dataset.batch(np.random.default_rng([seed, step]).choice(admitted, rows))

        return batch

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.data and spec.data.stream:
            yield "the windows of a stream all have one length. Set data.stream = false."
