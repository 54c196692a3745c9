"""What the encoder receives: vectors and their layout, in rows that fit the context.

Short rows may be packed together, and long ones are read in windows. No objective sees either.
"""

import bisect
from collections.abc import Callable

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch, Layout, State
from lmloom._interfaces.encoder import Blueprint
from lmloom._interfaces.spec import Spec

_WINDOW_TOKENS = 8192  # in one pass, where no gradient has to be kept


# Vectors and their layout


def input_width(spec: Spec) -> int:
    """The width of the vectors that the encoder gets."""
    encoder = spec.encoder
    width = spec.model.embedding.own_width(spec.tokenizer.size) or encoder.width
    if spec.model.tie and width != encoder.output_width:
        raise LmloomError(
            f"model.tie: the embedding has width {width}, "
            f"but the encoder's outputs have {encoder.output_width}. Make them equal, or set "
            "model.tie = false."
        )
    return width if encoder.any_input_width else encoder.width


def build_embedding(spec: Spec, blueprint: Blueprint) -> nn.Module:
    part = spec.model.embedding
    module = part.build(blueprint)
    shape = blueprint.vocab_size, blueprint.width
    if blueprint.tied and getattr(getattr(module, "weight", None), "shape", None) != shape:
        raise LmloomError(
            f"model.tie: the module of {type(part).__name__} has no `weight` of {list(shape)}. "
            "Set model.tie = false."
        )
    return module


def completed(layout: Layout, ids: Tensor, state: State, spec: Spec) -> Layout:
    """Give a layout its ids and positions, or raise if the encoder would misread it."""
    encoder, context, time = spec.encoder, spec.model.context, ids.shape[1]
    if time > context and not (encoder.recurrent or encoder.extrapolates):
        raise LmloomError(f"{time} tokens do not fit in model.context = {context}")
    positions, documents = layout.positions, layout.documents
    if documents is not None and state is not None:
        raise LmloomError("a row of several documents cannot follow a state")
    for name in ("positions", "documents", "capacity"):
        if getattr(layout, name) is not None and name not in encoder.honours:
            raise LmloomError(f'this encoder, or a part in it, does not honour "{name}"')
    if documents is not None and positions is None and "positions" in encoder.honours:
        positions = _places_in(documents)
    return attrs.evolve(layout, ids=ids, positions=positions)


def with_history(ids: Tensor, before: Tensor, documents: Tensor | None, bos: int) -> Tensor:
    """Each id after its n predecessors: [batch, time, n + 1]. `before` has the first one's."""
    look_back = before.shape[1]
    windows = torch.cat([before, ids], 1).unfold(1, look_back + 1, 1)
    if documents is None:
        return windows
    distances = torch.arange(look_back, -1, -1, device=ids.device)
    return windows.where(distances <= _places_in(documents)[..., None], bos)


def _places_in(documents: Tensor) -> Tensor:
    """The place of each token in its own document."""
    places = torch.arange(documents.shape[1], device=documents.device)
    return places - (places * (documents != documents.roll(1, 1))).cummax(1).values


# Packing


@attrs.frozen
class Packed:
    """A padded batch in fewer rows. `places` says where each position went, once flattened."""

    ids: Tensor
    layout: Layout
    places: Tensor

    def unpack(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, 1).index_select(0, self.places.flatten())
        return rows.view(*self.places.shape, -1)


def pack(batch: Batch) -> Packed | None:
    """The batch in fewer rows, or None if none is saved. No row grows longer than before."""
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


def as_packed(batch: Batch) -> Batch:
    """The rows that the encoder reads under `data.pack`. They have no true targets."""
    if "windows" in batch.extras or (packed := pack(batch)) is None:
        return batch
    scored = torch.zeros_like(packed.ids, dtype=torch.bool)
    scored.view(-1)[packed.places[batch.scored_mask]] = True
    real, documents = packed.layout.real, packed.layout.documents
    return Batch(ids=packed.ids, targets=packed.ids, real=real, scored=scored, documents=documents)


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


# Long texts


def encode_windows(encode: Callable[[Batch], Tensor], batch: Batch, *, pool: bool) -> Tensor:
    """Encode rows that hold long texts, by window. With `pool`, each gets its windows' mean."""
    plan = batch.extras["windows"]
    rows, starts = plan[..., 0].nonzero(as_tuple=True)
    lengths, prefix, places = plan[rows, starts].unbind(1)
    time = torch.arange(int(lengths.max()), device=plan.device)
    where = rows[:, None], (starts[:, None] + time).clamp(max=plan.shape[1] - 1)
    windows = Batch(
        ids=batch.ids[where],
        targets=batch.targets[where],
        real=time < lengths[:, None],
        scored=time == places[:, None],
        prefix=prefix,
    )
    size = len(rows) if torch.is_grad_enabled() else max(_WINDOW_TOKENS // len(time), 1)
    found = torch.cat(
        [encode(part)[part.scored_mask if pool else part.real_mask] for part in windows.split(size)]
    )
    shape = *batch.ids.shape, found.shape[1]
    if not pool:
        return found.new_zeros(shape).index_put((batch.real_mask,), found)
    sums = found.new_zeros(len(plan), found.shape[1]).index_add(0, rows, found)
    return (sums / torch.bincount(rows)[:, None])[:, None].expand(shape)
