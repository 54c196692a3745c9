"""The records that carry data and state to a model, and its loss back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmloom._errors import LmloomError
from lmloom._interfaces.data import Example

State = Any
"""Batch-first tensors in any nesting of tuples, named tuples, lists and dicts, or None at first."""


def map_state(function: Callable[..., Tensor], first: State, *others: State) -> State:
    """Apply `function` to the corresponding tensors of states that have one structure."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: map_state(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple | list):
        items = [map_state(function, *branches) for branches in zip(first, *others, strict=True)]
        return items if isinstance(first, list) else _as_tuple(items, first)
    return first


def with_classes_of(model: State, plain: State) -> State:
    """Give a stored state its named tuples back, as they are in the state `model`."""
    if isinstance(plain, dict) and isinstance(model, dict):
        return {key: with_classes_of(model.get(key), value) for key, value in plain.items()}
    if isinstance(plain, tuple | list) and isinstance(model, tuple | list) and model:
        items = [with_classes_of(model[min(i, len(model) - 1)], x) for i, x in enumerate(plain)]
        return items if isinstance(plain, list) else _as_tuple(items, model)
    return plain


def _as_tuple(items: list[Any], like: Any) -> Any:
    return like._make(items) if hasattr(like, "_make") else tuple(items)


@attrs.define
class Carry:
    """Takes a recurrent state into a batch and the next one out, unseen by the objective.

    With `follows`, the rows go on from those of the step before, whose state the trainer fills in.
    """

    before: State = None
    after: State = None
    follows: bool = False


def tensors_in(*trees: Any) -> list[Tensor]:
    """The tensors of some states or arguments, in the order in which `map_state` visits them."""
    found: list[Tensor] = []
    map_state(found.append, trees)  # type: ignore[arg-type]
    return found


@attrs.define(kw_only=True, eq=False)  # torch.compile cannot follow the making of a frozen one.
class Layout:
    """What an encoder may know about its inputs, besides their vectors.

    `real` is [batch, time], or None when every position is. Padding is always on the right, and
    no state is kept from a padded batch, so a causal encoder can ignore it.

    `prefix` is [batch]: how many of these inputs belong to a context, or to the first of two
    texts. It is None in running text. With `documents` it is [batch, time]: at each position, that
    of its own document, to compare with `positions`.

    `ids`, [batch, time], are the tokens. A mask that is no symbol of the vocabulary has the id 0.

    `positions` is [batch or 1, time], or None when they count on from the state. `documents`,
    [batch, time], numbers the texts that share a row and must not see each other. No state is kept
    from such a batch either.

    `capacity` comes with a state in generation, and says that no row will be longer than
    that. The rows may be at different positions. An encoder gets these three only if its `honours`
    names them.

    `history`, [batch, any number], has the ids before a pass that has no state. It is for an
    embedding that looks further back than the context.

    `memo` is for what the modules of one pass share.
    """

    real: Tensor | None = None
    prefix: Tensor | None = None
    ids: Tensor | None = None
    positions: Tensor | None = None
    documents: Tensor | None = None
    capacity: int | None = None
    history: Tensor | None = None
    memo: dict[str, Any] = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self.memo = {}  # torch.compile cannot follow a factory.

    def pick(self, values: Tensor) -> Tensor:
        """The real positions of `values`: [batch, time, ...] becomes [real, ...]."""
        return values.flatten(0, 1) if self.real is None else values[self.real]


@attrs.frozen(kw_only=True, eq=False)
class Batch:
    """Rows of tokens. The input at each position is in `ids`, the token after it in `targets`.

    Both are [batch, time], as are the masks `real` and `scored`, where None means all. A prompt
    is real but not scored, and `prefix` has its length, as in `Layout`. If the head has labels,
    the scored `targets` are those, or -1 in an unlabelled example.

    `documents` is there if rows hold several, as in `Layout`.

    `extras` holds any other tensors with a row each: held-out rows have the number of their text
    as "owner", and their place in it as "start". The extra "history" is as in `Layout`. `examples`
    has each row's, if they are prompts that the objective has the model answer.

    If rows hold long texts as windows, end to end, the extra "windows" is [batch, time, 3]. At the
    first position of each window it has its length, its prefix and the place that answers.
    """

    ids: Tensor
    targets: Tensor
    real: Tensor | None = None
    scored: Tensor | None = None
    prefix: Tensor | None = None
    documents: Tensor | None = None
    group: int = 1  # rows that belong together, as the answers to one context do
    extras: Mapping[str, Tensor] = attrs.Factory(dict)
    examples: Sequence[Example] = ()
    carry: Carry | None = None
    _on_host: Tensor | None = attrs.field(default=None, init=False, repr=False)  # `scored_mask`

    @classmethod
    def from_ids(cls, ids: Tensor) -> Self:
        """Predict each token of `ids`, [batch, time + 1], from those before it."""
        return cls(ids=ids[:, :-1], targets=ids[:, 1:])

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]], prefix: Sequence[int] | None = None) -> Self:
        """Make a padded batch of rows of any lengths. The first `prefix` of each are a prompt."""
        batch = cls.from_ids(pad_sequence([torch.tensor(row) for row in rows], batch_first=True))
        places = torch.arange(1, batch.ids.shape[1] + 1)  # of the targets
        real = places < torch.tensor([[len(row)] for row in rows])
        if prefix is None:
            return attrs.evolve(batch, real=real)
        given = torch.tensor(prefix)
        return attrs.evolve(
            batch, real=real, scored=real & (places >= given[:, None]), prefix=given
        )

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """Make one batch of the rows of several batches of one kind, padded to one length."""
        if any(batch.carry for batch in batches):
            raise LmloomError('joined batches carry no state on. Set loader = "windows".')
        kinds = {
            (b.prefix is None, b.documents is None, b.group, *sorted(b.extras)) for b in batches
        }
        if len(kinds) != 1:
            raise LmloomError("batches to join need the same prefix, documents, group and extras")

        def stacked(*tensors: Tensor) -> Tensor:
            if tensors[0].ndim == 1:
                return torch.cat(tensors)
            return pad_sequence([row for tensor in tensors for row in tensor], batch_first=True)

        names = "ids", "targets", "real_mask", "scored_mask", "prefix", "documents"
        fields = ([*(getattr(b, name) for name in names), dict(b.extras)] for b in batches)
        ids, targets, real, scored, prefix, documents, extras = map_state(stacked, *fields)
        return cls(
            ids=ids,
            targets=targets,
            real=None if real.all() else real,
            scored=None if scored.all() else scored,
            prefix=prefix,
            documents=documents,
            group=batches[0].group,
            extras=extras,
            examples=tuple(example for batch in batches for example in batch.examples),
        )

    @property
    def layout(self) -> Layout:
        """What an encoder has to know about the rows: padding, prompts and documents."""
        history = self.extras.get("history")
        return Layout(real=self.real, prefix=self.prefix, documents=self.documents, history=history)

    @property
    def real_mask(self) -> Tensor:
        """Which inputs are no padding, [batch, time], and never None."""
        return torch.ones_like(self.ids, dtype=torch.bool) if self.real is None else self.real

    @property
    def scored_mask(self) -> Tensor:
        """Which targets count, [batch, time], and never None."""
        return self.real_mask if self.scored is None else self.scored

    def pick(self, values: Tensor) -> Tensor:
        """The scored positions of `values`: [batch, time, ...] becomes [scored, ...]."""
        if self.real is None and self.scored is None:
            return values.flatten(0, 1)
        usual = values.is_cuda and values.shape[:2] == self.ids.shape
        if not usual or (mask := self._mask_on_host()) is None:
            return values[self.scored_mask]
        places = mask.flatten().nonzero()[:, 0]
        return values.flatten(0, 1).index_select(0, _sent(places, values.device))

    def scored_rows(self) -> Tensor:
        """The numbers of the rows in which any target counts."""
        if (mask := self._mask_on_host()) is None:
            return self.scored_mask.any(1).nonzero()[:, 0]
        return _sent(mask.any(1).nonzero()[:, 0], self.ids.device)

    def _mask_on_host(self) -> Tensor | None:
        """A valid copy of `scored_mask` on the CPU, where counting needs no wait for a GPU."""
        if self._on_host is None:
            return None
        mask = self.scored_mask  # Its version counts the changes made to it in place.
        return None if mask.is_inference() or mask._version else self._on_host

    def to(self, device: torch.device | str) -> Self:
        """The same batch on another device."""
        if self.ids.is_cpu and torch.device(device).type == "cuda":
            return self._map(lambda tensor: _sent(tensor, device), self.scored_mask.clone())
        return self._map(lambda tensor: tensor.to(device))

    def split(self, size: int) -> Iterator[Self]:
        """Batches of at most `size` groups, each with its own share of the carried state."""
        for start in range(0, len(self.ids), size * self.group):
            yield self.rows(slice(start, start + size * self.group))

    def rows(self, rows: slice | Tensor | Sequence[int]) -> Self:
        """A batch of some of the rows: a slice, their numbers, or a mask of [batch].

        Numbers and masks have to take each group whole, and in its order.
        """
        if not isinstance(rows, slice):
            return self._selected(torch.as_tensor(rows, device="cpu"))
        carry = self.carry and Carry(map_state(lambda tensor: tensor[rows], self.carry.before))
        on_host = None if self._on_host is None else self._on_host[rows]
        return self._map(
            lambda tensor: tensor[rows], on_host, carry=carry, examples=self.examples[rows]
        )

    def _selected(self, choice: Tensor) -> Self:
        count, is_mask = len(self.ids), choice.dtype == torch.bool
        if choice.ndim != 1 or (is_mask and len(choice) != count):
            raise LmloomError(
                f"rows are chosen by a list of numbers, or by a mask of [{count}], and not by a "
                f"tensor of {[*choice.shape]}"
            )
        numbers = torch.arange(count)[choice if len(choice) else []]
        whole = numbers[:: self.group, None] // self.group * self.group + torch.arange(self.group)
        if not numbers.equal(whole.flatten()):
            raise LmloomError(
                f"each {self.group} rows of this batch belong together, so choose all or none of "
                "them. For a mask of the groups, give mask.repeat_interleave(batch.group)."
            )

        def select(tensor: Tensor) -> Tensor:
            return tensor[numbers.to(tensor.device)]

        carry = self.carry and Carry(map_state(select, self.carry.before))
        examples = tuple(self.examples[row] for row in numbers.tolist()) if self.examples else ()
        return self._map(select, map_state(select, self._on_host), carry=carry, examples=examples)

    def _map(
        self, function: Callable[[Tensor], Tensor], on_host: Tensor | None = None, **changes: Any
    ) -> Self:
        fields = attrs.asdict(self, recurse=False, filter=lambda field, _: field.init)
        batch = type(self)(**map_state(function, fields) | changes)
        object.__setattr__(batch, "_on_host", on_host)  # `attrs.evolve` drops it, as it should.
        return batch


def without_padding(batch: Batch) -> Batch:
    """Cut a batch to its longest row, with any extras that have a value for each position."""
    shape, time = batch.ids.shape, max(int(batch.real_mask.sum(1).max()), 1)
    return batch._map(lambda tensor: tensor[:, :time] if tensor.shape[:2] == shape else tensor)


def _sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Send a tensor to a GPU through pinned memory, so that the host need not wait."""
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


class Loss(NamedTuple):
    """A sum and the number of its terms, so that every token weighs the same in any batching."""

    total: Tensor
    terms: int

    @property
    def mean(self) -> Tensor:
        """The total divided by the number of terms."""
        return self.total / max(self.terms, 1)
