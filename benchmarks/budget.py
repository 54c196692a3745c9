"""A run with nothing but data and a budget, in shares of a hand-tuned spec's time."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import harness

# The layers, width, batch and steps. The long one has the shape that a budget's rules would give.
HAND_TUNED = {"short": (2, 128, 8, 800), "long": (3, 192, 16, 3200)}


class Result(NamedTuple):
    name: str
    seconds: float  # of training and validation
    bits_per_byte: float
    flops: float | None


def hand_tuned(layers: int, width: int, batch: int, steps: int) -> dict[str, Any]:
    return {
        "tokenizer.vocab_size": 4096,
        "model.context": 256,
        "encoder": f"{{layers = {layers}, width = {width}}}",
        "regularizer": [],
        "train": f"{{steps = {steps}, batch_size = {batch}}}",
    }


def train(name: str, corpus: Path, settings: dict[str, Any], **variables: str) -> Result:
    data = {f"data.{split}": corpus / split for split in ("train", "validation")}
    data = data if corpus.is_dir() else {"data.train": corpus}
    flags = [f"--set={key}={value}" for key, value in (settings | data).items()]
    with tempfile.TemporaryDirectory() as scratch:
        (spec := Path(scratch, "empty.toml")).touch()
        options = [spec, "--json", "--device=cpu", f"--out={scratch}/run", *flags]
        summary = harness.process("-m", "lmloom", "train", *options, **variables).summary
        last = Path(scratch, "run/metrics.jsonl").read_text().splitlines()[-1]
    seconds, loss = json.loads(last)["seconds"], summary["validation"]["bits_per_byte"]
    flops = summary.get("flops")
    work = f", {flops:.2g} FLOPs" if flops else ""
    print(f"{name}: {loss:.3f} bits per byte in {seconds:.0f} s{work}", flush=True)
    return Result(name, seconds, loss, flops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a file, or a folder with train and validation")
    parser.add_argument("--release", type=Path, help="a checkout to run the hand-tuned spec with")
    parser.add_argument("--length", choices=HAND_TUNED, default="short")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.25])
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE for the hand-tuned")
    options = parser.parse_args()
    print(harness.machine())
    spec = hand_tuned(*HAND_TUNED[options.length]) | dict(s.split("=", 1) for s in options.set)
    peer = train("hand-tuned", options.corpus, spec, **harness.checkout(options.release))
    for share in options.shares:
        budget = f"{peer.seconds * share:.0f}s"
        train(f"a budget of {budget}", options.corpus, {"train.budget": budget})


if __name__ == "__main__":
    main()
