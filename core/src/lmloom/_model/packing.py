"""A padded batch in fewer rows, for the length of one pass. So no objective or head sees it."""

import bisect

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._interfaces.batch import Batch, Layout


@attrs.frozen
class Packed:
    """`places` says where each position of the padded batch went, in the flattened rows."""

    ids: Tensor
    layout: Layout
    places: Tensor

    def unpack(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, 1).index_select(0, self.places.flatten())
        return rows.view(*self.places.shape, -1)


def pack(batch: Batch) -> Packed | None:
    """None if that would save nothing. No row grows longer than those of the batch."""
    if batch.real is None or batch.documents is not None or batch.carry:
        return None
    lengths, time = np.array(batch.real.sum(1).tolist()), batch.ids.shape[1]
    rows, starts = _first_places(lengths, time)
    if (count := rows.max() + 1) == len(lengths):
        return None
    steps = np.arange(time)
    real = steps < lengths[:, None]
    places = (rows * time + starts)[:, None] + steps * real
    origins = np.full((count, time), -1)
    origins.flat[places[real]] = np.flatnonzero(real)

    def sent(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(batch.ids.device)

    known, documents = sent(origins.clip(0)), sent(origins // time)
    layout = Layout(
        real=documents >= 0,
        prefix=None if batch.prefix is None else batch.prefix[known // time],
        documents=documents,
    )
    return Packed(batch.ids.flatten()[known], layout, sent(places))


def _first_places(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Each text's row and its start there. The longest go first, each where it fits best."""
    rows, starts = np.zeros((2, len(lengths)), np.int64)
    rooms: list[tuple[int, int]] = []
    for text in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[text])
        best = bisect.bisect_left(rooms, (length,))
        room, row = rooms.pop(best) if best < len(rooms) else (capacity, len(rooms))
        rows[text], starts[text] = row, capacity - room
        bisect.insort(rooms, (room - length, row))
    return rows, starts
