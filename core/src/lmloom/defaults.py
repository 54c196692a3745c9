"""The parts that the core ships, so that it runs with no plugin.

A spec gets the embedding, heads and loaders unless it names others, and the adapters through
`[model]`. Two kinds of data need more of the core than a reader gets. Plugins register all
their names as they would any others.
"""

from lmloom._config.embeddings import LearnedEmbedding, OneHotEmbedding
from lmloom._config.heads import NoHead, TokenHead
from lmloom._data.loaders import LengthGrouped, Shuffled, TruncatedBPTT, Windows
from lmloom._data.mixture import Mixture
from lmloom._data.token_files import TokenFiles
from lmloom._model.adapters import FastLinear, Freeze, Init

__all__ = [
    "FastLinear",
    "Freeze",
    "Init",
    "LearnedEmbedding",
    "LengthGrouped",
    "Mixture",
    "NoHead",
    "OneHotEmbedding",
    "Shuffled",
    "TokenFiles",
    "TokenHead",
    "TruncatedBPTT",
    "Windows",
]
