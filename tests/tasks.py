"""Toy data for each task, and specs that learn it in a moment."""

import random
from pathlib import Path

from support import tiny, with_tables

PEOPLE, PLACES = ["Ada", "Bo Li", "Cy"], ["Oslo", "New York"]
NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four"}


def reviews(count, seed=0):
    draw, moods = (
        random.Random(seed).choice,
        {"fine": "good", "great": "good", "dull": "bad", "poor": "bad"},
    )
    rows = [
        (draw(["a", "so", "such a"]), draw([*moods]), draw(["film", "book"])) for _ in range(count)
    ]
    return "text,label\n" + "".join(f"{' '.join(row)},{moods[row[1]]}\n" for row in rows)


def travels(count, seed=0):
    def tagged(name, label):
        return "".join(f"{w}\t{'I' if i else 'B'}-{label}\n" for i, w in enumerate(name.split()))

    draw = random.Random(seed).choice
    return "".join(
        f"{tagged(draw(PEOPLE), 'PER')}went\tO\nto\tO\n{tagged(draw(PLACES), 'LOC')}.\tO\n\n"
        for _ in range(count)
    )


def numbers(count, seed=0):
    source = random.Random(seed)
    rows = [source.sample([*NUMBERS], source.randint(1, 4)) for _ in range(count)]
    return "source\ttarget\n" + "".join(
        f"{' '.join(r)}\t{' '.join(map(NUMBERS.get, r))}\n" for r in rows
    )


def praise(count, seed=0):
    draw = random.Random(seed).choice
    rows = (
        f"a\t {draw(['fine', 'great'])} film\t {draw(['dull', 'poor'])} film\n"
        for _ in range(count)
    )
    return "prompt\tchosen\trejected\n" + "".join(rows)


DATA = {"preferences": praise, "table": reviews, "conll": travels, "pairs": numbers}


def task(reader, **tables):
    """It writes train.txt and valid.txt."""
    Path("train.txt").write_text(DATA[reader](120))
    Path("valid.txt").write_text(DATA[reader](20, seed=1))
    direction = "prefix" if reader == "pairs" else "bidirectional"
    spec = tiny(
        data={"type": reader, "train": "train.txt", "validation": "valid.txt"},
        tokenizer={"type": "word"},
        encoder={"type": "transformer", "width": 32, "layers": 2, "direction": direction},
        train={"steps": 150 if reader == "pairs" else 40, "batch_size": 16},
    )
    return with_tables(spec, tables)


def from_model(name, reader, model=None, **tables):
    spec = task(reader)
    kept = {key: spec[key] for key in ("data", "train")}
    return kept | {"model": {"from": name, **(model or {})}, "optimizer": {"lr": 5e-3}} | tables
