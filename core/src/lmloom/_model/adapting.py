"""The order in which adapters change a model."""

from collections.abc import Mapping

from torch import Tensor

from lmloom._config.serialize import as_table
from lmloom._errors import LmloomError
from lmloom._interfaces.adapter import Adapter
from lmloom._model.adapters import FastLinear, Freeze, Init
from lmloom._model.merging import apply_checked, merged_weights
from lmloom._model.network import Network
from lmloom._model.weights import HOLLOW, load_pretrained, patterns


def initialise(model: Network) -> None:
    options = model.spec.model
    short = (
        [] if options.init == "default" else [Init(scheme=options.init, scale=options.init_scale)]
    )
    for adapter in (*short, *model.spec.adapter):
        adapter.initialise(model)


def adapt(model: Network, base: Network | None = None, *, blank: bool = False) -> None:
    """The weights of `base` arrive after the adapters that last from it, and before any others.

    A `blank` model has no weights yet, so it cannot be run to check an adapter.
    """
    freeze = model.spec.model.freeze
    lasting = [as_table(each) for each in base.spec.adapter if each.lasting] if base else []
    inherited: list[Adapter] = [] if freeze is None else [Freeze(layers=freeze)]
    new: list[Adapter] = []
    for adapter in model.spec.adapter:
        is_next = lasting[:1] == [as_table(adapter)]
        (inherited if is_next else new).append(adapter)
        del lasting[:is_next]
        if is_next and any(each.lasting for each in new):  # The run would reopen in another order.
            raise LmloomError("adapter: list those of model.from first, and any new ones after")
    learning = {weight.parameter for weight in model.weights()}
    fresh: dict[str, Tensor] = {}
    for adapter in inherited:
        adapter.apply(model)
    if base:
        dropped = [each for each in base.spec.adapter if as_table(each) in lasting]
        names = load_pretrained(model, base, merged_weights(base, dropped))
        fresh = {name: p for name, p in model.named_parameters() if name in names and p in learning}
    for adapter in (*new, FastLinear()):
        if blank:
            adapter.apply(model)
        else:
            apply_checked(adapter, model)
    if freeze is not None and not model.weights():
        raise LmloomError("model.freeze leaves nothing to train. Set model.tie = false.")
    _refuse_if_frozen(fresh)


def _refuse_if_frozen(fresh: Mapping[str, Tensor]) -> None:
    """Random weights would stay random. One that starts as a constant, as a bias does, is sound."""
    frozen = {} if HOLLOW.get() else {k: p for k, p in fresh.items() if not p.requires_grad}
    if names := [name for name, weight in frozen.items() if weight.min() != weight.max()]:
        raise LmloomError(
            f"model.from lacks {patterns(names)}, and these random weights are frozen, so they "
            "would never be trained. Leave out the adapter or model.freeze, or keep its parts."
        )
