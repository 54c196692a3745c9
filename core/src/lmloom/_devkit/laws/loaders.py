"""The laws of loaders."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from lmloom._api.plan import plan_new
from lmloom._config.layers import read_layers
from lmloom._config.resolve import RawSpec
from lmloom._devkit.laws.law import law, require
from lmloom._devkit.laws.models import ModelBench
from lmloom._devkit.laws.stand_ins import Answered, Lines, data_of
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.corpus import Loader

_DATA = {"a stream": {}, "documents": data_of(Lines, stream=False), "examples": data_of(Answered)}
_STEPS = 12


@attrs.define
class LoaderBench(ModelBench):
    part: Loader

    def surroundings(self) -> dict[str, Any]:
        """The first kind of data that it takes."""
        plain = ModelBench(self.part)
        return next((data for data in _DATA.values() if not plain.refused(**data)), {})

    def _builders(self) -> Iterator[tuple[str, Callable[[int], Callable[[int], Batch]]]]:
        """For each kind of data that it takes, a way to build it for some number of rows."""
        plain = ModelBench(self.part)
        names = [name for name in _DATA if not plain.refused(**_DATA[name])]
        for name in names or _DATA:  # If it refuses all, the law says why.
            with self.scratch():
                tables = plain.spec(**_DATA[name])
                plan = plan_new(RawSpec(read_layers(tables)))
                spec, corpus = plan.spec, plan.corpus
                assert corpus
                batches = corpus.training_set(spec).batches
                yield name, lambda rows, batches=batches: batches(rows, _STEPS)  # type: ignore[misc]

    @law("the edges of an epoch, and data with fewer items than a batch has rows")
    def rows(self) -> None:
        """Every step has as many items as it was asked for."""
        for name, build in self._builders():
            for rows, step in itertools.product((1, 5, 40), range(_STEPS)):
                batch = build(rows)(step)
                found = len(batch.ids) // batch.group
                require(found == rows, f"of {name}, step {step} has {found} items, not {rows}")

    @law("a counter or a generator that outlives a step. Seed one from `[seed, step]` instead")
    def repeatable(self) -> None:
        """A batch depends on the seed and the step, and not on which steps came before."""
        for name, build in self._builders():
            batch_of = build(5)
            in_order = [batch_of(step).ids for step in range(_STEPS)]
            for step in reversed(range(_STEPS)):
                same = build(5)(step).ids.equal(in_order[step])
                require(same, f"of {name}, step {step} has other rows if it is asked for first")
