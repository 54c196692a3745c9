"""Objectives for heads with labels. The batch says which positions answer, so they are one loss."""

import attrs

import lmloom


@attrs.frozen
class Classification(lmloom.Objective):
    """The projection's loss on the label of each text or pair."""

    outputs = ("labels",)

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        return model.loss(batch.pick(model.encode(batch)), batch.pick(batch.targets))


@attrs.frozen
class Tagging(Classification):
    """The projection's loss on the tag of each word, however many pieces it has."""

    outputs = ("tags",)
