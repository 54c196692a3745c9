"""Does mlm help a tagger? One encoder, pretrained here and from random weights."""

import argparse
import statistics
import tempfile
from pathlib import Path

import lmloom

ENCODER = {"type": "transformer", "width": 128, "layers": 2, "direction": "bidirectional"}
RATES = (0.003, 0.01)


def tagger(folder: Path, start: dict, rate: float, seed: int) -> lmloom.Model:
    files = {"train": folder / "train.conll", "validation": folder / "valid.conll"}
    spec = {
        "seed": seed,
        "data": {"type": "conll", "test": folder / "test.conll", **files},
        "regularizer": [{"type": "dropout", "rate": 0.2}],
        "optimizer": {"type": "muon", "lr": rate, "embedding_scale": 3},
        "train": {"epochs": 5},
    }
    return lmloom.train(spec | start, progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.conll, valid.conll and test.conll")
    parser.add_argument("text", type=Path, nargs="+", help="to pretrain on")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as base:
        shared = {"encoder": ENCODER, "model": {"context": 64}}
        masked = {
            "preset": "masked",
            "data": {"train": options.text},
            "tokenizer": {"type": "bpe", "vocab_size": 4096},
            "train": {"steps": 1500, "batch_size": 32},
        }
        print("pretrained:", lmloom.train(masked | shared, base, progress=False).summary)
        starts = {
            "mlm": {"model": {"from": base}},
            "random": shared | {"tokenizer": {"from": base}},
        }
        for name, start in starts.items():
            trials = {rate: tagger(options.folder, start, rate, 1) for rate in RATES}
            rate = max(trials, key=lambda rate: trials[rate].summary["validation"]["f1"])
            models = [trials[rate], *(tagger(options.folder, start, rate, s) for s in (2, 3))]
            scores = [round(model.evaluate(split="test")["f1"], 3) for model in models]
            print(f"from {name}, at rate {rate}: test F1 {statistics.fmean(scores):.3f} {scores}")


if __name__ == "__main__":
    main()
