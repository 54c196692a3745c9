"""No output may depend on a later token. The laws ask that of a part, and a trial of a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lmloom._devkit.laws.law import require_same
from lmloom._inference.windows import sliding_windows
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.data import ExampleData
from lmloom._interfaces.network import Network
from lmloom._model.snapshot import Snapshot, restoring_modes
from lmloom._runtime.devices import RNG_LOCK, seeded

_LONGEST_IN_TRAINING, _LONGEST_EXAMPLE = 256, 1024  # tokens
_WATCHED_SYMBOLS = 256

Outputs = Callable[[Tensor, bool], Tensor]
"""Of some ids, in training or not: [rows, time, features]. It draws the same numbers each time."""


def require_causal(outputs: Outputs, ids: Tensor) -> None:
    for training in (False, True):
        _require_causal_in_mode(outputs, ids, training)


def _require_causal_in_mode(outputs: Outputs, ids: Tensor, training: bool) -> None:
    length, before = ids.shape[1], outputs(ids, training)
    mode = "training" if training else "evaluation"
    for t in dict.fromkeys(t for t in (length - 1, 5, 1, length // 2 + 1) if 0 < t < length):
        changed = torch.cat([ids[:, :t], _others(ids[:, t:])], dim=1)
        story = f"in {mode}, [row, time, feature] after changing the tokens from time {t}"
        story += " in every row"
        require_same(story, before[:, :t], outputs(changed, training)[:, :t])


def _others(ids: Tensor) -> Tensor:
    return (ids == 0).long()


def require_causal_model(model: Network, text: Sequence[int] = ()) -> None:
    """With its own weights on the ids of `text`, and with noisy weights on random ids.

    The rows are as long as those of evaluation, since a leak may need the distance.
    """
    if model.spec.encoder.direction == "bidirectional":
        return
    shape = 2, evaluation_length(model)
    random = torch.randint(model.tokenizer.size, shape, generator=_generator())
    _require_no_leak(model, repeated(text, shape) if text else random)
    with _noisy(model):
        _require_no_leak(model, random)


def _require_no_leak(model: Network, ids: Tensor) -> None:
    outputs = functools.partial(_outputs, model)
    _require_causal_in_mode(outputs, ids, training=False)
    window = min(model.spec.window, _LONGEST_IN_TRAINING)
    _require_causal_in_mode(outputs, ids[:, :window], training=True)
    # In evaluation, the next row of a batch holds the text that comes next.
    changed = torch.cat([ids[:1], _others(ids[1:])])
    story = "in evaluation, [time, feature] after changing the tokens of the next row"
    require_same(story, outputs(ids, False)[0], outputs(changed, False)[0])


def _outputs(model: Network, ids: Tensor, training: bool) -> Tensor:
    """By the way that evaluation takes, on which the head and the projection could leak too."""

    def watched(logits: Tensor, rows: slice) -> Tensor:
        both = logits.clone(), model.spec.projection.log_probs(logits).exp()
        return torch.cat([each[:, :_WATCHED_SYMBOLS] for each in both], dim=1)

    ids, snapshot = ids.to(model.device), Snapshot(model)  # A pass may change a buffer.
    try:
        with RNG_LOCK, seeded(0, model.device), torch.no_grad(), restoring_modes(model):
            model.train(training)
            if model.spec.head.outputs != "tokens":
                return model.advance(ids)[0].cpu()
            hidden = model.encode(Batch(ids=ids, targets=ids.roll(-1, 1)))
            return model.map_logits(hidden.flatten(0, 1), watched).view(*ids.shape, -1).cpu()
    finally:
        snapshot.restore()


def evaluation_length(model: Network) -> int:
    if isinstance(model.spec.data, ExampleData) or model.spec.data is None:
        return min(model.spec.model.context, _LONGEST_EXAMPLE)
    # A recurrent model is evaluated in pieces far longer than any that it has learned from.
    return min(sliding_windows(model).context, max(model.spec.model.context, _LONGEST_IN_TRAINING))


def repeated(text: Sequence[int], shape: tuple[int, int]) -> Tensor:
    """The text row after row, as often as it takes to fill the shape."""
    places = torch.arange(shape[0] * shape[1]) % len(text)
    return torch.tensor(text)[places].view(shape)


@contextlib.contextmanager
def _noisy(model: Network) -> Iterator[None]:
    originals = [parameter.detach().to("cpu", copy=True) for parameter in model.parameters()]
    add_noise(model)
    try:
        yield
    finally:
        for parameter, original in zip(model.parameters(), originals, strict=True):
            parameter.detach().copy_(original)


def add_noise(model: Network) -> None:
    """To every weight, frozen ones too. Fresh zeros would hide most faults."""
    generator = _generator()
    for parameter in (each.detach() for each in model.parameters()):
        scale = (parameter[0].numel() if parameter.ndim > 1 else 25) ** -0.5
        parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
