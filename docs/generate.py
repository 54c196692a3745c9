"""Write what the docs take from the code: python docs/generate.py

That is all of parts.md, and the last section, "Laws", of the pages in plugins/.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import lmloom
from lmloom._devkit.laws.cases import BENCHES
from lmloom._devkit.laws.parts import Bench

DOCS = Path(__file__).parent
LAWS = "\n## Laws\n"
HEADING = """# Parts

Every first-party part and its options, as `lmloom describe` gives them. `python docs/generate.py`
writes this page from their classes, and a test keeps it current.
"""


def parts() -> Iterator[str]:
    yield HEADING
    for kind, group in itertools.groupby(lmloom.list_parts(), key=lambda part: part["kind"]):
        yield f"## {kind}\n"
        for part in (lmloom.describe(kind, each["name"]) for each in group):
            yield f"### `{part['name']}`\n\n{part['description']}\n"
            if part["options"]:
                yield "| Option | Default | Takes | Meaning |\n|---|---|---|---|"
                for option in part["options"]:
                    value = option["default"]
                    default = "" if value is None else f"`{json.dumps(value)}`"
                    cells = [f"`{option['name']}`", default, option["expects"], option["help"]]
                    yield f"| {' | '.join(cells)} |"
                yield ""


def laws(bench: type[Bench]) -> Iterator[str]:
    if bench is Bench:
        yield "\nEvery part keeps these. The page of each kind has its others.\n"
    else:
        yield "\nBeside [those of every part](README.md#laws):\n"
    yield "| Law | Statement | If it fails, look at |\n|---|---|---|"
    for law in bench.laws():
        if bench is Bench or law not in Bench.laws():
            yield f"| `{law.name}` | {law.statement} | {law.look_at} |"
    yield ""


def pages() -> Iterator[tuple[Path, str]]:
    yield DOCS / "parts.md", "\n".join(parts())
    for name, bench in {"README": Bench, **BENCHES}.items():
        path = DOCS / "plugins" / f"{name}.md"
        written = path.read_text(encoding="utf-8").partition(LAWS)[0]
        yield path, written + LAWS + "\n".join(laws(bench))


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
