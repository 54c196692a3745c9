"""How a new model gets its first weights: from its adapters, and from the model in `model.from`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, cast

from torch import Tensor

from lmloom._config.resolve import find_part
from lmloom._config.serialize import as_table
from lmloom._errors import LmloomError
from lmloom._interfaces.adapter import Adapter
from lmloom._model.linear import use_fast_products
from lmloom._model.merging import apply_checked, merged_weights
from lmloom._model.network import Network
from lmloom._model.weights import HOLLOW, fill_weights


def initialise(model: Network) -> None:
    """Let the adapters draw the fresh weights, beginning with that of `model.init`."""
    options = model.spec.model
    if options.init != "default":
        _adapter("init", scheme=options.init, scale=options.init_scale).initialise(model)
    for adapter in model.spec.adapter:
        adapter.initialise(model)


def adapt(model: Network, base: Network | None = None, *, blank: bool = False) -> None:
    """Apply the adapters. The weights of `base` arrive after those that last from it.

    A `blank` model has no weights yet, so it cannot be run to check an adapter.
    """
    inherited, new, dropped = _sorted_adapters(model, base)
    learning = {weight.parameter for weight in model.weights()}
    if (freeze := model.spec.model.freeze) is not None:
        _adapter("freeze", layers=freeze).apply(model)
    for adapter in inherited:
        adapter.apply(model)
    fresh: dict[str, Tensor] = {}
    if base:
        names = _load_pretrained(model, base, merged_weights(base, dropped))
        fresh = {name: p for name, p in model.named_parameters() if name in names and p in learning}
    for adapter in new:
        if blank:
            adapter.apply(model)
        else:
            apply_checked(adapter, model)
    use_fast_products(model, model.head)
    if freeze is not None and not model.weights():
        raise LmloomError("model.freeze leaves nothing to train. Set model.tie = false.")
    _refuse_if_frozen(fresh)


def _adapter(name: str, **options: Any) -> Adapter:
    """The adapter that a key of `[model]` stands for."""
    return cast(Adapter, find_part(Adapter.kind, name)(**options))


def _sorted_adapters(
    model: Network, base: Network | None
) -> tuple[list[Adapter], list[Adapter], list[Adapter]]:
    """The model's adapters that last from `base`, its new ones, and those that it leaves out."""
    waiting = [adapter for adapter in base.spec.adapter if adapter.lasting] if base else []
    inherited: list[Adapter] = []
    new: list[Adapter] = []
    for adapter in model.spec.adapter:
        if not waiting or as_table(adapter) != as_table(waiting[0]):
            new.append(adapter)
        elif any(earlier.lasting for earlier in new):  # The run would reopen in another order.
            raise LmloomError("adapter: list those of model.from first, and any new ones after")
        else:
            inherited.append(adapter)
            del waiting[0]
    return inherited, new, waiting


def _refuse_if_frozen(fresh: Mapping[str, Tensor]) -> None:
    """Refuse random weights that would never be trained. A constant, such as a bias, is sound."""
    frozen = {} if HOLLOW.get() else {k: p for k, p in fresh.items() if not p.requires_grad}
    if names := [name for name, weight in frozen.items() if weight.min() != weight.max()]:
        raise LmloomError(
            f"model.from lacks {_patterns(names)}, and these random weights are frozen, so they "
            "would never be trained. Leave out the adapter or model.freeze, or keep its parts."
        )


def _load_pretrained(model: Network, base: Network, weights: Mapping[str, Tensor]) -> set[str]:
    """Give `model` those `weights` of `base` that it has a name for. Returns the other names."""
    ours, theirs = model.state_dict(), dict(weights)
    if base.spec.model.tie and "head.weight" in ours:
        theirs["head.weight"] = cast(Tensor, base.embedding.weight).detach()
    if model.objective is None or base.objective is None:  # One's own weights are no loss.
        theirs = {k: v for k, v in theirs.items() if not k.startswith("objective.")}
        theirs |= {k: v for k, v in ours.items() if k.startswith("objective.")}
    if not model.spec.objective.masked:
        theirs.pop("mask_embedding.weight", None)
    head = model.spec.head.inherit(base.spec.head, _of_head(ours), _of_head(theirs))
    theirs = {k: v for k, v in theirs.items() if not k.startswith("head.")}
    theirs |= {f"head.{name}": tensor for name, tensor in head.items()}
    shorter, longer = model.spec.model.context, base.spec.model.context

    def read(name: str) -> Tensor:
        tensor: Tensor = theirs.get(name, ours[name])
        by_position = (tensor.shape[:1], ours[name].shape[:1]) == ((longer,), (shorter,))
        return tensor[:shorter] if by_position else tensor

    origin = f"model.from = {model.spec.model.from_}"
    fill_weights(model, read, origin)
    for names, fate in (
        (ours.keys() - theirs.keys(), "it lacks these weights, which start afresh"),
        (theirs.keys() - ours.keys(), "these of its weights are not used"),
    ):
        if names and not HOLLOW.get():
            warnings.warn(f"{origin}: {fate}: {_patterns(names)}", stacklevel=1)
    return ours.keys() - theirs.keys()


def _of_head(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix("head."): v for k, v in weights.items() if k.startswith("head.")}


def _patterns(names: Iterable[str]) -> str:
    """The modules that hold the weights, with a star for the number of a layer."""
    modules = (name.split(".")[:4] for name in names)
    starred = {".".join("*" if step.isdecimal() else step for step in steps) for steps in modules}
    return ", ".join(sorted(starred))
