"""Writes the conversations of these examples to the folder `data` beside this file."""

import builtins
import inspect
import json
import math
import random
from pathlib import Path

FOLDER = Path(__file__).with_name("data")
QUESTIONS = ("What does {} do?", "What is {} for?", "Explain {}.", "Tell me about {}.")


def about_python():
    """Four ways to ask about each function, and the first sentence of its docstring."""
    owners = {"": builtins, "math.": math, "str.": str, "list.": list, "dict.": dict, "set.": set}
    for prefix, owner in owners.items():
        for name, value in inspect.getmembers(owner, inspect.isroutine):
            lines = [line for line in (value.__doc__ or "").splitlines() if line.endswith(".")]
            for question in QUESTIONS if lines and not name.startswith("_") else ():
                yield {"prompt": question.format(prefix + name), "completion": lines[0].strip()}


def sums():
    """Each has a right answer, but no worked solution to imitate."""
    for a in range(10, 50):
        for b in range(10, a + 1):
            yield {"system": "Be brief.", "prompt": f"What is {a} + {b}?", "total": a + b}


FOLDER.mkdir(exist_ok=True)
for name, records in {"python": [*about_python()], "sums": [*sums()]}.items():
    random.Random(0).shuffle(records)
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    print(f"Wrote {len(records):,} records to {FOLDER / name}.jsonl.")
