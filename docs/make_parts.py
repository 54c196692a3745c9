"""Write parts.md from the installed parts' classes: python docs/make_parts.py"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import lmloom

HEADING = """# Parts

Every first-party part and its options, as `lmloom describe` gives them. `python docs/make_parts.py`
writes this page from their classes, and a test keeps it current.
"""


def lines() -> Iterator[str]:
    yield HEADING
    for kind, parts in itertools.groupby(lmloom.list_parts(), key=lambda part: part["kind"]):
        yield f"## {kind}\n"
        for part in (lmloom.describe(kind, each["name"]) for each in parts):
            yield f"### `{part['name']}`\n\n{part['description']}\n"
            if part["options"]:
                yield "| Option | Default | Takes | Meaning |\n|---|---|---|---|"
                for option in part["options"]:
                    value = option["default"]
                    default = "" if value is None else f"`{json.dumps(value)}`"
                    cells = [f"`{option['name']}`", default, option["expects"], option["help"]]
                    yield f"| {' | '.join(cells)} |"
                yield ""


if __name__ == "__main__":
    Path(__file__).with_name("parts.md").write_text("\n".join(lines()), encoding="utf-8")
