"""Write out the language reference that ships with Python: real text that needs no download."""

import sys
from pathlib import Path
from pydoc_data.topics import topics


def main(path: Path) -> None:
    # The topics quote each other at length. A held-out paragraph must not also be trained on.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    path.write_text("\n\n".join(paragraphs), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
