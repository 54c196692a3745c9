"""The time and the peak memory of whole commands, at a usual size and at ten times that."""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness

QUICK = ["--set=train.steps=20", "--set=data.validation=0.001"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about a megabyte, such as tiny Shakespeare")
    source = parser.parse_args().text
    lines = [line for line in source.read_text(encoding="utf-8").splitlines() if line.strip()]
    print(harness.machine())
    with tempfile.TemporaryDirectory() as scratch:
        writer, judge = Path(scratch, "writer"), Path(scratch, "judge")

        def file(count: int, end: str = "\n") -> Path:
            with (path := Path(scratch, "input.txt")).open("w", encoding="utf-8") as opened:
                opened.writelines(x + end for x in itertools.islice(itertools.cycle(lines), count))
            return path

        def command(*arguments: object) -> harness.Run:
            return harness.process("-m", "lmloom", *arguments)

        def jobs(times: int) -> Iterator[tuple[str, harness.Run]]:
            many, by_line = (
                50_000 * times,
                ["--set=data.documents=line", "--set=data.stream=false"],
            )
            yield "train: a corpus of 50,000 lines", harness.train("--data", file(many), *QUICK)
            yield "train: each a document", harness.train("--data", file(many), *QUICK, *by_line)
            yield "train: all on one line", harness.train("--data", file(many, " "), *QUICK)
            yield "score: 2,000 lines", command("score", writer, "--input", file(2000 * times))
            yield (
                "score: all on one line",
                command("score", writer, "--input", file(2000 * times, " ")),
            )
            yield "predict: 2,000 lines", command("predict", judge, "--input", file(2000 * times))
            length = ["--temperature=0", f"--max-tokens={1000 * times}"]
            yield "generate: 1,000 tokens", command("generate", writer, *length)

        command("train", "--data", source, *QUICK, "--out", writer)
        table = Path(scratch, "table.csv")
        table.write_text("text,label\n" + "so good,yes\nso bad,no\n" * 200)
        start = ["--set=data.type=table", f"--set=model.from={writer}", "--set=train.steps=5"]
        command("train", "--data", table, *start, "--out", judge)
        for (name, usual), (_, large) in zip(list(jobs(1)), jobs(10), strict=True):
            print(
                f"{name:34} {usual.seconds:5.1f} to {large.seconds:5.1f} s   "
                f"{usual.peak_bytes / 1e9:.2f} to {large.peak_bytes / 1e9:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
