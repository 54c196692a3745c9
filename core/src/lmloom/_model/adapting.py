"""The order in which adapters change a model."""

from lmloom._errors import LmloomError
from lmloom._model.adapters import FastLinear, Freeze, Init
from lmloom._model.network import Network
from lmloom._model.weights import take_over


def initialise(model: Network) -> None:
    options = model.spec.model
    short = (
        [] if options.init == "default" else [Init(scheme=options.init, scale=options.init_scale)]
    )
    for adapter in (*short, *model.spec.adapter):
        adapter.initialise(model)


def adapt(model: Network, base: Network | None = None) -> None:
    """The weights of `base` arrive after the adapters that it has too, and before any new ones."""
    adapters, freeze = model.spec.adapter, model.spec.model.freeze
    inherited = [n for n, each in enumerate(adapters, 1) if base and each in base.spec.adapter]
    old = max(inherited, default=0)
    for adapter in (*([] if freeze is None else [Freeze(layers=freeze)]), *adapters[:old]):
        adapter.apply(model)
    if base:
        take_over(model, base)
    for adapter in (*adapters[old:], FastLinear()):
        adapter.apply(model)
    if freeze is not None and not model.weights():
        raise LmloomError("model.freeze leaves nothing to train. Set model.tie = false.")
