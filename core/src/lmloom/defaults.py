"""The parts that the core ships, so that it runs with no plugin.

A spec gets the embedding, heads and loaders unless it names others, and the adapters through
`[model]`. Plugins register their names as they would any others.
"""

from lmloom._config.embeddings import LearnedEmbedding, OneHotEmbedding
from lmloom._config.heads import NoHead, TokenHead
from lmloom._data.loaders import LengthGrouped, TruncatedBPTT, Windows
from lmloom._model.adapters import FastLinear, Freeze, Init

__all__ = [
    "FastLinear",
    "Freeze",
    "Init",
    "LearnedEmbedding",
    "LengthGrouped",
    "NoHead",
    "OneHotEmbedding",
    "TokenHead",
    "TruncatedBPTT",
    "Windows",
]
