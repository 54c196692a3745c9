"""Write the pages that come from the code: python docs/generate.py"""

from collections.abc import Iterator
from pathlib import Path

from generators import api, commands, laws, options

DOCS = Path(__file__).parent
NOTICE = "<!-- `python docs/generate.py` writes this page from the code. -->\n"
REFERENCE = {
    "api": api.for_users,
    "plugin-api": api.for_plugins,
    "laws": laws.page,
    "commands": commands.page,
    "parts": options.parts,
    "spec-keys": options.spec_keys,
}


def pages() -> Iterator[tuple[Path, str]]:
    for name, lines in REFERENCE.items():
        title, *rest = lines()
        yield DOCS / "reference" / f"{name}.md", "\n".join([title, NOTICE, *rest])


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
