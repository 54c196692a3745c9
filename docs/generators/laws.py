"""The laws of every kind of part. One that several kinds share is stated once."""

import collections
from collections.abc import Iterable, Iterator

from generators import table
from lmloom_devkit.cases import BENCHES
from lmloom_devkit.laws import Bench, Law


def page() -> Iterator[str]:
    yield "# Laws"
    yield "[`lmloom plugin check`](../plugins/README.md#checking-the-laws) tests these."
    yield "A piece of the transformer keeps those of an encoder.\n"
    yield from section("Every part", Bench.laws())
    kinds = collections.defaultdict[Law, list[str]](list)
    for kind, bench in BENCHES.items():
        for law in bench.laws():
            if law not in Bench.laws():
                kinds[law].append(kind)
    groups = collections.defaultdict[str, list[Law]](list)
    for law, names in kinds.items():
        groups[", ".join(sorted(names))].append(law)
    for title in sorted(groups, key=lambda title: (-title.count(","), title)):
        yield from section(title, groups[title])


def section(title: str, laws: Iterable[Law]) -> Iterator[str]:
    yield f"## {title}\n"
    rows = ([f"`{law.name}`", law.statement, law.look_at] for law in laws)
    yield from table(["Law", "Statement", "If it fails, look at"], rows)
