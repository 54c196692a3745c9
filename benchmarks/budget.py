"""A run with nothing but data and a budget, in shares of a hand-tuned spec's time.

With `--beside`, the peer is instead the default of another version of lmloom, on a budget.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

import harness

# The layers, width, batch and steps. The long one has the shape that a budget's rules would give.
HAND_TUNED = {"short": (2, 128, 8, 800), "long": (3, 192, 16, 3200)}


class Result(NamedTuple):
    seconds: float  # of training and validation
    bits_per_byte: float


def hand_tuned(layers: int, width: int, batch: int, steps: int) -> dict[str, Any]:
    return {
        "tokenizer.vocab_size": 4096,
        "model.context": 256,
        "model.embedding": "learned",
        "encoder": f"{{layers = {layers}, width = {width}, heads = {width // 32}}}",
        "encoder.feed_forward.expansion": 4,
        "optimizer": "{lr = 0.03, embedding_scale = 1, output_scale = 0.2, weight_decay = 0}",
        "regularizer": [],
        "train": f"{{steps = {steps}, batch_size = {batch}}}",
    }


def train(
    name: str, corpus: Path, settings: dict[str, Any], python: str = sys.executable
) -> Result:
    data = {f"data.{split}": corpus / split for split in ("train", "validation")}
    data = data if corpus.is_dir() else {"data.train": corpus, "data.held_out_from": "end"}
    flags = [f"--set={key}={value}" for key, value in (settings | data).items()]
    with tempfile.TemporaryDirectory() as scratch:
        (spec := Path(scratch, "empty.toml")).touch()
        options = [spec, "--json", "--device=cpu", f"--out={scratch}/run", *flags]
        summary = harness.process("-m", "lmloom", "train", *options, python=python).summary
        last = Path(scratch, "run/metrics.jsonl").read_text().splitlines()[-1]
    seconds, loss = json.loads(last)["seconds"], summary["validation"]["bits_per_byte"]
    flops = summary.get("flops")
    work = f", {flops:.2g} FLOPs" if flops else ""
    print(f"{name}: {loss:.3f} bits per byte in {seconds:.0f} s{work}", flush=True)
    return Result(seconds, loss)


def plot(lines: dict[str, list[Result]], path: Path) -> None:
    """Each point is the end of a run of its own."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        axes = Figure((5.5, 3.3), layout="constrained").subplots()
        for (name, results), style in zip(lines.items(), ("ks", "o-", "^--"), strict=False):
            axes.plot(*zip(*results, strict=True), style, label=name)
        axes.axhline(next(iter(lines.values()))[0].bits_per_byte, color="k", linewidth=0.5)
        axes.set(xlabel="seconds", ylabel="validation bits per byte", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        axes.figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a file, or a folder with train and validation")
    parser.add_argument("--length", choices=HAND_TUNED, default="short")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.25])
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE for the hand-tuned")
    parser.add_argument("--float32", action="store_true", help="repeat each budget in float32")
    parser.add_argument("--plot", type=Path, help="a file for loss against time")
    parser.add_argument("--beside", nargs=2, metavar=("PYTHON", "BUDGET"), help="another install")
    options = parser.parse_args()
    print(harness.machine())
    spec = hand_tuned(*HAND_TUNED[options.length]) | dict(s.split("=", 1) for s in options.set)
    name, python = "hand-tuned", sys.executable
    if options.beside:
        name, python, spec = "the other", options.beside[0], {"train.budget": options.beside[1]}
    peer = train(name, options.corpus, spec, python)
    lines = {name: [peer]}
    budgets = [f"{peer.seconds * share:.0f}s" for share in options.shares]
    variants: dict[str, dict[str, str]] = {"a budget": {}}
    if options.float32:
        variants["a budget in float32"] = {"train.precision": "float32"}
    for name, settings in variants.items():
        lines[name] = [
            train(f"{name}, {budget}", options.corpus, settings | {"train.budget": budget})
            for budget in budgets
        ]
    if options.plot:
        plot(lines, options.plot)


if __name__ == "__main__":
    main()
