"""Each module turns one kind of code into lines of Markdown."""

from collections.abc import Iterable, Iterator, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Nothing, if there are no rows."""
    if lines := [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows]:
        yield from [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines, ""]
