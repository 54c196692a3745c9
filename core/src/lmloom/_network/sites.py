"""Named places in a model at which regularizers act on the activations."""

from collections.abc import Sequence

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.blueprint import Site
from lmloom._interfaces.regularizer import Regularizer


class SiteBuilder:
    """Builds each site that is asked for, and remembers the names."""

    def __init__(self, regularizers: Sequence[Regularizer]) -> None:
        self.regularizers = regularizers
        self.offered: set[str] = set()

    def __call__(self, name: str, width: int) -> Site:
        self.offered.add(name)
        here = (r for r in self.regularizers if r.sites is None or name in r.sites)
        modules = (regularizer.build(name, width) for regularizer in here)
        return Site(module for module in modules if module is not None)

    def refuse_unknown_sites(self) -> None:
        for index, regularizer in enumerate(self.regularizers):
            for name in regularizer.sites or ():
                if name not in self.offered:
                    raise LmloomError(
                        f'regularizer[{index}].sites: this model has no site "{name}". '
                        + suggest(name, self.offered)
                    )
