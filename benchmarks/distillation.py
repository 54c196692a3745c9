"""A small student with and without a teacher, on the same steps and data order, over three seeds.

The text is cut into training, validation and test. Validation picks each checkpoint, and the
figures are on the test split.
"""

import argparse
import tempfile
from pathlib import Path

import harness
import lmloom

STUDENT = {"encoder.width": 32, "encoder.layers": 1, "train.steps": 400, "regularizer": []}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    cut = {"validation": 0.05, "test": 0.05, "held_out_from": "end"}
    data = {"data": {"train": parser.parse_args().text, **cut}, "model": {"embedding": "learned"}}

    def measured(name: str, overrides: dict[str, object], out: Path | None = None) -> None:
        model = lmloom.train(data, out, overrides=overrides, progress=False)
        bits, size = model.evaluate(split="test")["bits_per_byte"], model.summary["parameters"]
        print(f"{name:20} {size:9,} parameters  {bits:.4f} bits per byte", flush=True)

    print(harness.machine())
    with tempfile.TemporaryDirectory() as scratch:
        teacher = Path(scratch, "teacher")
        measured("teacher", {}, teacher)
        for seed in (1, 2, 3):
            alone = STUDENT | {"seed": seed}
            measured(f"seed {seed}, alone", alone)
            measured(
                f"seed {seed}, distilled", alone | {"objective": {"type": "kl", "teacher": teacher}}
            )


if __name__ == "__main__":
    main()
