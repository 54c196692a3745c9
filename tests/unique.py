"""Text that never repeats, for tests of what is trained on and what is held out."""

import gzip
import random
from pathlib import Path


def prose(lines, seed=0, words=8, letters="abcdefghijklmnopqrstuvwxyz"):
    draw = random.Random(seed).choices
    return "".join(
        " ".join("".join(draw(letters, k=5)) for _ in range(words)) + "\n" for _ in range(lines)
    )


def table(labels, seed=0):
    rows = zip(prose(len(labels), seed, words=3).splitlines(), labels, strict=True)
    return "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    return name


def text_of(split):
    return "".join(piece.text for piece in split.chunks())
