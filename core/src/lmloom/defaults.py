"""The parts that the core ships, so that it runs with no plugin.

A spec gets the embedding, heads and loaders unless it names others, and the adapters through
`[model]`. Two kinds of data need more of the core than a reader gets. Plugins register all
their names as they would any others.
"""

from lmloom._data.loaders import LengthGrouped, Shuffled, TruncatedBPTT, Windows
from lmloom._data.mixture import Mixture
from lmloom._data.token_files import TokenFiles

__all__ = [
    "LengthGrouped",
    "Mixture",
    "Shuffled",
    "TokenFiles",
    "TruncatedBPTT",
    "Windows",
]
