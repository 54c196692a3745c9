"""The two distributions that hold the core: the bundle, and the core alone."""

import importlib.metadata

BUNDLE, CORE = "lmloom", "lmloom-core"


def installed() -> importlib.metadata.Distribution:
    """The bundle, or else the core alone."""
    try:
        return importlib.metadata.distribution(BUNDLE)
    except importlib.metadata.PackageNotFoundError:
        return importlib.metadata.distribution(CORE)
