"""`lmloom benchmark` beside lm-evaluation-harness's own back end for transformers.

    python benchmarks/zero_shot.py FOLDER [--tasks A,B] [--limit 200]

FOLDER has task files in `tasks`, whose data is relative to it. The peer needs `accelerate`.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from harness import machine, process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tasks", default="local_lambada,local_arc_easy,local_piqa")
    parser.add_argument("--limit", default="200")
    parser.add_argument("--batch-sizes", default="4,16", help="Of the peer.")
    options = parser.parse_args()
    os.chdir(options.folder)
    shared = ["--tasks", options.tasks, "--limit", options.limit, "--device", "cpu"]
    print(machine())

    ours = process(
        "-m", "lmloom", "benchmark", f"hf:{options.model}", "--include=tasks", "--json", *shared
    )
    print(f"lmloom: {ours.seconds:.0f} s, {ours.peak_bytes / 1e9:.1f} GB", ours.summary["results"])
    for size in options.batch_sizes.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            model = ["--model", "hf", "--model_args", f"pretrained={options.model}"]
            rest = ["--include_path", "tasks", "--batch_size", size, "--output_path", scratch]
            peer = process("-m", "lm_eval", *model, *rest, *shared)
            theirs = json.loads(next(Path(scratch).rglob("*.json")).read_text())["results"]
        gap = max(
            abs(value - theirs[task][f"{name},none"])
            for task, figures in ours.summary["results"].items()
            for name, value in figures.items()
            if not name.endswith("_stderr")
        )
        print(
            f"the peer in batches of {size}: {peer.seconds:.0f} s, {peer.peak_bytes / 1e9:.1f} GB. "
            f"lmloom is {peer.seconds / ours.seconds:.2f} times as fast, and differs by {gap:.1g}."
        )


if __name__ == "__main__":
    main()
