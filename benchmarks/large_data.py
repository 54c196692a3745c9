"""Whole runs of five steps on a corpus of many gigabytes, and on a million labelled examples.

Each shard is the lines of the given texts in another order, so that no two are alike.
"""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import harness
import lmloom


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="some tens of megabytes in all")
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--examples", type=int, nargs="*", default=[10**5, 10**6])
    options = parser.parse_args()
    sources = [lmloom.Source(str(path)) for path in options.texts]
    lines = [line.strip() + "\n" for each in sources for line in each.lines() if line.strip()]
    print(harness.machine())
    with tempfile.TemporaryDirectory() as scratch:
        if options.gigabytes:
            corpus(lines, options.gigabytes, Path(scratch))
        for count in options.examples:
            with (table := Path(scratch, "table.csv")).open("w", encoding="utf-8") as file:
                pairs = ((f"{n} {random.choice(lines)[:200]}", "ab"[n % 2]) for n in range(count))
                csv.writer(file).writerows([("text", "label")])
                csv.writer(file).writerows(pairs)
            flags = [f"--data={table}", "--set=data.type=table", "--set=data.validation=0.001"]
            report(f"{count:,} examples", Path(scratch), *flags)


def corpus(lines: list[str], gigabytes: float, scratch: Path) -> None:
    def write_shard(number: int) -> int:
        random.Random(number).shuffle(lines)
        return (shards / f"{number:04}.txt").write_bytes("".join(lines).encode())

    (shards := scratch / "shards").mkdir()
    (held_out := scratch / "held-out.txt").write_text("A short text to validate on.\n" * 20)
    bpe = lmloom.get("tokenizer", "bpe")(vocab_size=32_000).fit(lines[::8])
    lmloom.build({"tokenizer": bpe}).save(vocabulary := scratch / "vocabulary")
    count = round(gigabytes * 1e9 / write_shard(0))
    for number in range(1, count):
        write_shard(number)
    flags = [f"--data={shards}", f"--set=data.validation={held_out}"]
    flags.append(f"--set=tokenizer.from={vocabulary}")
    for name in ("with an empty cache", "again", "with one more shard"):
        if "shard" in name:
            write_shard(count)
        time.sleep(2)  # A file that has only just changed is not remembered.
        report(f"{gigabytes:g} GB in {count} shards, {name}", scratch, *flags)


def report(name: str, scratch: Path, *flags: str) -> None:
    command = ["-m", "lmloom", "train", "--json", "--overwrite", f"--out={scratch}/run", *flags]
    command += ["--set=train.steps=5", "--set=train.device=cpu"]
    run = harness.process(*command, LMLOOM_CACHE=f"{scratch}/cache")
    print(f"{name}: {run.seconds:.1f} s, peak {run.peak_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
