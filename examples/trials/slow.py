"""A control for trials: AdamW with a rate that is secretly 30 times too low."""

import attrs

import lmloom

AdamW = lmloom.get("optimizer", "adamw")


@attrs.frozen
class SlowAdamW(AdamW):
    """With its default rate it loses badly. Tuning should show that it is AdamW."""

    def build(self, weights):
        return AdamW.build(attrs.evolve(self, lr=self.lr / 30), weights)


@lmloom.hookimpl
def lmloom_register(registry):
    registry.add("optimizer", "slow-adamw", SlowAdamW)
