"""A data set's folder often has a README and a licence, which hold no examples."""

from collections.abc import Sequence

import lmloom


def without_readmes(sources: Sequence[lmloom.Source], *, strict: bool) -> Sequence[lmloom.Source]:
    """One that is given alone is meant to be read."""
    return [source for source in sources if not (strict and source.is_readme)] or sources
