"""The last section, "Laws", of the page of each kind of part."""

from collections.abc import Iterator
from pathlib import Path

from generators import table
from lmloom_devkit.cases import BENCHES
from lmloom_devkit.laws import Bench

HEADING = "\n## Laws\n"


def pages(folder: Path) -> Iterator[tuple[Path, str]]:
    for name, bench in {"README": Bench, **BENCHES}.items():
        path = folder / f"{name}.md"
        written = path.read_text(encoding="utf-8").partition(HEADING)[0]
        yield path, written + HEADING + "\n".join(section(bench))


def section(bench: type[Bench]) -> Iterator[str]:
    if bench is Bench:
        yield "\nEvery part keeps these laws. The page of each kind has its others.\n"
    else:
        yield "\nA part of this kind keeps these laws, and [those of every part](README.md#laws).\n"
    own = (law for law in bench.laws() if bench is Bench or law not in Bench.laws())
    rows = ([f"`{law.name}`", law.statement, law.look_at] for law in own)
    yield from table(["Law", "Statement", "If it fails, look at"], rows)
