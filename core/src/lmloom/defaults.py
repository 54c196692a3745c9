"""The parts that a model has unless its spec names others, so that the core runs with no plugin.

They use the interfaces alone, and plugins register their names as they would any others.
"""

from lmloom._config.heads import NoHead, TokenHead
from lmloom._data.loaders import LengthGrouped, TruncatedBPTT, Windows
from lmloom._model.adapters import FastLinear, Freeze, Init

__all__ = [
    "FastLinear",
    "Freeze",
    "Init",
    "LengthGrouped",
    "NoHead",
    "TokenHead",
    "TruncatedBPTT",
    "Windows",
]
