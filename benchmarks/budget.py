"""A run with nothing but data and a budget, in a half and a quarter of a hand-tuned spec's time."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import harness

HAND_TUNED = {
    "tokenizer.vocab_size": 4096,
    "model.context": 256,
    "encoder": "{layers = 2, width = 128}",
    "regularizer": [],
    "train": "{steps = 800, batch_size = 8}",
}


def train(folder: Path, settings: dict[str, Any], **variables: str) -> tuple[float, float]:
    """The seconds of training and validation, and the bits per byte."""
    data = {f"data.{split}": folder / split for split in ("train", "validation")}
    flags = [f"--set={key}={value}" for key, value in (settings | data).items()]
    with tempfile.TemporaryDirectory() as scratch:
        (spec := Path(scratch, "empty.toml")).touch()
        options = [spec, "--json", "--device=cpu", f"--out={scratch}/run", *flags]
        summary = harness.process("-m", "lmloom", "train", *options, **variables).summary
        last = Path(scratch, "run/metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last)["seconds"], summary["validation"]["bits_per_byte"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the folders train and validation")
    parser.add_argument("--peer", type=Path, help="a checkout to run the hand-tuned spec with")
    options = parser.parse_args()
    sources = (
        [*options.peer.glob("core/src"), *options.peer.glob("plugins/*/src")]
        if options.peer
        else []
    )
    variables = {"PYTHONPATH": os.pathsep.join(map(str, sources))}
    print(harness.machine())
    whole, loss = train(options.folder, HAND_TUNED, **variables)
    print(f"hand-tuned: {loss:.3f} bits per byte in {whole:.0f} s", flush=True)
    for share in (2, 4):
        for name, settings in (("as planned", {}), ("in float32", {"train.precision": "float32"})):
            budget = {"train.budget": f"{whole / share:.0f}s"}
            seconds, loss = train(options.folder, settings | budget)
            print(f"1/{share} of that, {name}: {loss:.3f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
