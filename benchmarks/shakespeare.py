"""Time to 1.88 nats per character on tiny Shakespeare, beside nanoGPT's CPU recipe.

Our time is the whole process: imports, tokenising into a cold cache, training, validation and
saving. The peer's is its training steps alone. Our own validation carries its state through the
text, so the loss is measured again afterwards with the peer's context of 64.
"""

import argparse
import statistics
import sys
from pathlib import Path

import harness
import nanogpt_recipe

SPEC = Path(__file__).parents[1] / "examples" / "shakespeare.toml"
TARGET = 1.88


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="tiny Shakespeare's input.txt")
    parser.add_argument("--seeds", type=int, default=3, help="our runs, half before the peer's")
    parser.add_argument("--peer-steps", type=int, default=nanogpt_recipe.STEPS, help="to time")
    options = parser.parse_args()

    def ours(seed: int) -> harness.Run:
        arguments = SPEC, "--data", options.text, f"--set=seed={seed}"
        return harness.train(*arguments, measured_with=["--context=64"])

    seeds = range(1, options.seeds + 1)
    runs = [ours(seed) for seed in seeds[::2]]
    seconds, loss = nanogpt_recipe.run(options.text.read_text(), options.peer_steps)
    runs += [ours(seed) for seed in seeds[1::2]]

    peer = seconds * nanogpt_recipe.STEPS / options.peer_steps
    held_out = [run.summary for run in runs]
    # The text is ASCII, so bytes are characters. The cost of our EOS is counted against us.
    losses = [figures["loss"] * figures["tokens"] / figures["bytes"] for figures in held_out]
    print(harness.machine())
    print(f"peer    {peer:6.1f} s  {loss:.4f} nats per character after {options.peer_steps} steps")
    for run, nats in zip(runs, losses, strict=True):
        print(f"lmloom  {run.seconds:6.1f} s  {nats:.4f} nats per character")
    ratios = sorted(peer / run.seconds for run in runs)
    print(f"{statistics.median(ratios):.1f} times sooner ({ratios[0]:.1f} to {ratios[-1]:.1f})")
    if max(losses) > TARGET:
        sys.exit(f"a run did not reach {TARGET}")


if __name__ == "__main__":
    main()
