"""Three of import-linter's contracts, extended to every plugin in this folder.

import-linter takes no wildcard in the name of a top-level package. In these contracts `lmloom_*`
stands for all the plugins, and their imports are in the graph that is checked.
"""

from pathlib import Path
from typing import Any

import grimp
from importlinter import Contract, ContractCheck
from importlinter.contracts.forbidden import ForbiddenContract
from importlinter.contracts.independence import IndependenceContract
from importlinter.contracts.protected import ProtectedContract

PLUGINS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/src/*/__init__.py"))
PACKAGES = ["lmloom", *PLUGINS]


class WithPlugins(Contract):
    def __init__(
        self, name: str, session_options: dict[str, Any], contract_options: dict[str, Any]
    ) -> None:
        options = {
            key: PLUGINS if value == ["lmloom_*"] else value
            for key, value in contract_options.items()
        }
        super().__init__(name, session_options | {"root_packages": PACKAGES}, options)

    def check(self, graph: grimp.ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        return super().check(grimp.build_graph(*PACKAGES, cache_dir=None), verbose, **kwargs)


class Forbidden(WithPlugins, ForbiddenContract):
    pass


class Protected(WithPlugins, ProtectedContract):
    pass


class Independence(WithPlugins, IndependenceContract):
    pass
