"""Peak memory of a whole training run on a large corpus, made by shuffling the words of a text."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import harness


def write_corpus(words: list[bytes], size: int, path: Path) -> None:
    choices, generator = np.array(words, dtype=object), np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < size:
            lines = choices[generator.integers(len(words), size=(1000, 20))]
            file.writelines(b" ".join(line) + b"\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to lmloom train.")
    parser.add_argument("texts", type=Path, nargs="+", help="where the words come from")
    parser.add_argument("--gigabytes", type=float, default=1)
    options, flags = parser.parse_known_args()
    words = [word for path in options.texts for word in path.read_bytes().split()]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.txt")
        write_corpus(words, round(options.gigabytes * 10**9), corpus)
        del words
        run = harness.train("--data", corpus, *flags)
    print(harness.machine())
    print(
        f"{options.gigabytes:g} GB of text, {run.summary['parameters']:,} parameters, "
        f"{run.summary['steps']} steps: peak {run.peak_bytes / 10**9:.2f} GB, {run.seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
