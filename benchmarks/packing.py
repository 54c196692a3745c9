"""One epoch of SST-2's sentences: padded, in batches of like lengths, and packed."""

import argparse
from pathlib import Path
from typing import Any

import harness
import lmloom

ROUNDS, SENTENCES, CONTEXT = 3, 64, 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with the columns text and label")
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args()
    shared = {
        "tokenizer": {"type": "bpe", "vocab_size": 4096},
        "model": {"context": CONTEXT, "embedding": "learned"},
        "encoder": {"type": "transformer", "width": options.width, "layers": 2, "heads": 4},
        "optimizer": {"type": "adamw", "lr": 1e-3},
        "regularizer": [],
        "train": {"epochs": 1, "batch_size": SENTENCES, "eval_every": 10**6, "device": "cpu"},
    }
    files = {"train": str(options.table), "validation": 0.05}
    jobs = {
        "language model": {"type": "text", "field": "text", "stream": False},
        "classifier": {"type": "table"},
    }
    ways: dict[str, dict[str, Any]] = {
        "length-grouped": {"loader": "length-grouped"},
        "padded": {"loader": "shuffled"},
        "packed": {"data.pack": True},
    }
    print(harness.machine())
    for job, data in jobs.items():
        spec, times, losses = shared | {"data": files | data}, {way: [] for way in ways}, {}
        for _ in range(ROUNDS):
            for way, overrides in ways.items():
                history = lmloom.train(spec, overrides=overrides, progress=False).history
                times[way].append(history[-2]["seconds"] - history[0]["seconds"])
                losses[way] = history[-1]["validation"]["loss"]
        for way, own in times.items():
            ratio = harness.ratio(times["length-grouped"], own)
            print(f"{job}, {way}: {min(own):.1f} s, {ratio}, validation loss {losses[way]:.3f}")


if __name__ == "__main__":
    main()
