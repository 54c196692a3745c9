"""Maximum likelihood."""

import attrs

import lmloom


@attrs.frozen
class MLE(lmloom.Objective):
    """Maximum likelihood with teacher forcing: the projection's loss on each true next token."""

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        return model.loss(batch.pick(model.encode(batch)), batch.pick(batch.targets))
