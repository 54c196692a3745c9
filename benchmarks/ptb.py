"""Time to validation perplexity 114.4 on the Penn Treebank, beside PyTorch's example recipe.

Our time is the whole process, with a cold cache. The peer's is six epochs of training steps alone,
scaled from a few hundred before our run and as many after it.
"""

import argparse
import sys
from pathlib import Path

import harness
import word_lm_recipe

SPEC = Path(__file__).parents[1] / "examples" / "ptb-lstm.toml"
TARGET = 114.4
FILES = {"train": "ptb.train.txt", "validation": "ptb.valid.txt", "test": "ptb.test.txt"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with ptb.train.txt and the other two")
    parser.add_argument("--peer-steps", type=int, default=150, help="to time, twice")
    options = parser.parse_args()

    text = (options.folder / FILES["train"]).read_text()
    peer = [word_lm_recipe.seconds(text, options.peer_steps)]
    run = harness.train(SPEC, *(f"--set=data.{k}={options.folder / v}" for k, v in FILES.items()))
    peer.append(word_lm_recipe.seconds(text, options.peer_steps))

    figures, (low, high) = run.summary["validation"], sorted(peer)
    print(harness.machine())
    print(f"peer    {low:.0f} to {high:.0f} s")
    print(
        f"lmloom  {run.seconds:.0f} s, {figures['perplexity']:.1f} on {figures['tokens']:,} tokens"
    )
    print(f"{low / run.seconds:.1f} to {high / run.seconds:.1f} times sooner")
    if figures["perplexity"] > TARGET:
        sys.exit(f"the run did not reach {TARGET}")


if __name__ == "__main__":
    main()
