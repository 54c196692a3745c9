"""Named places in a model at which regularizers act on the activations."""

from collections.abc import Sequence

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.blueprint import Site
from lmloom._interfaces.regularizer import Regularizer


class SiteBuilder:
    """Builds each site that is asked for, and remembers the names."""

    def __init__(self, regularizers: Sequence[Regularizer]) -> None:
        self.regularizers = regularizers
        self.builders: dict[str, list[Regularizer]] = {}  # of the modules at each site

    def __call__(self, name: str, width: int) -> Site:
        here = (r for r in self.regularizers if r.sites is None or name in r.sites)
        built = [(r, module) for r in here if (module := r.build(name, width)) is not None]
        self.builders[name] = [regularizer for regularizer, _ in built]
        return Site(module for _, module in built)

    def refuse_unknown_sites(self) -> None:
        for index, regularizer in enumerate(self.regularizers):
            for name in regularizer.sites or ():
                if name not in self.builders:
                    raise LmloomError(
                        f'regularizer[{index}].sites: this model has no site "{name}". '
                        + suggest(name, self.builders)
                    )
