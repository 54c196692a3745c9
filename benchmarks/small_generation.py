"""Generation with the presets' small models, beside another checkout of lmloom."""

import argparse
import functools
import json
import statistics
import timeit
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import harness

PRESETS, TOKENS, ROUNDS = ("default", "transformer", "lstm"), 200, 3
UNEVEN = [topics["specialnames"][500 * i : 500 * i + 5 + 6 * i] for i in range(16)]
JOBS = {
    "one prompt, greedy": (["The"], {"temperature": 0}),
    "one prompt, sampled": (["The"], {"seed": 0}),
    "16 samples": (["The"] * 16, {"seed": 0}),
    "16 uneven prompts, greedy": (UNEVEN, {"temperature": 0}),
    "16 uneven prompts, seeded": (UNEVEN, {"seed": 0}),
}


def seconds() -> dict[str, float]:
    import lmloom

    found = {}
    warnings.simplefilter("ignore")  # The text repeats itself.
    for preset in PRESETS:
        model = lmloom.build(
            {"preset": preset, "data": {"train": {"text": "".join(topics.values())}}}
        ).eval()
        model.head.bias.data[model.tokenizer.eos] = -100
        for name, (prompts, options) in JOBS.items():
            job = functools.partial(model.generate, prompts, max_tokens=TOKENS, **options)
            found[f"{preset}, {name}"] = min(timeit.repeat(job, number=1, repeat=2))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkout", type=Path, nargs="?", help="without it, print one round as JSON"
    )
    if not (other := parser.parse_args().checkout):
        print(json.dumps(seconds()))
        return
    print(harness.machine())
    turns = [
        harness.process(__file__, **harness.checkout(each)).summary
        for each in (None, other) * ROUNDS
    ]
    for name in turns[0]:
        ours, theirs = ([turn[name] for turn in turns[side::2]] for side in (0, 1))
        rate = len(JOBS[name.partition(", ")[2]][0]) * TOKENS / statistics.median(ours)
        print(f"{name}: {rate:,.0f} tokens/s, {harness.ratio(theirs, ours)}")


if __name__ == "__main__":
    main()
