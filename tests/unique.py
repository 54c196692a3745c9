"""Text that never repeats, for tests of what is trained on and what is held out, and its splits."""

import gzip
import random
from pathlib import Path

import attrs

import lmloom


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
    content = text.encode() if isinstance(text, str) else text
    Path(name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    return name


def contents(data):
    """The documents or the examples that a reader finds in its training files."""
    if isinstance(data, lmloom.ExampleData):
        return list(data.examples(data.train.sources()))
    return ["".join(document) for document in data.read(data.train.sources())]


def reader(kind, files, **options):
    """A reader of some files, which are written from their names and contents."""
    return lmloom.get("data", kind)(train=[write(*file) for file in files.items()], **options)


def read(kind, content, name="data", **options):
    files = content if isinstance(content, dict) else {name: content}
    return contents(reader(kind, files, **options))


def text_of(split):
    return "".join(piece.text for piece in split.chunks())


def corpus_of(data):
    return lmloom.get("corpus", "default")().open(data, lmloom.Console(False), training=True)


def find_splits(data):
    """The splits that there are of unmixed data, as the data plugin holds them."""
    corpus = corpus_of(data)
    splits = corpus.train, corpus.split("validation"), corpus.split("test")
    return {split.name: split.portions[""] for split in splits if split}


def find_split(data, name):
    """One split as it is cut, with any copies."""
    return find_splits(attrs.evolve(data, held_out_copies="keep")).get(name)


def tokens_of(split, tokenizer):
    from lmloom_data.cache import cached

    return cached(split.job(tokenizer), lmloom.Console(False))
