"""Makes stopped runs on each way of reading data, with their files, and a trial and a benchmark.
Run it once for a release, from an install that is not editable and in an empty folder with a
neutral name: `cd /runs && python corpora.py`. Keep that folder as corpora-X.Y."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np

import lmloom
import lmloom_analysis

sys.path.insert(0, str(Path(__file__).parents[1]))
from releases.stored import PROBE, TEXT, StopHalfway

LINES = [line.split() for line in TEXT.splitlines()]
SMALL = {
    "tokenizer": "char",
    "model": {"context": 64},
    "encoder": {"width": 4, "layers": 1, "feed_forward": {"expansion": 1}},
    "train": {"steps": 8, "batch_size": 4, "eval_every": 2, "device": "cpu"},
}
SOURCES = [
    {"name": "prose", "train": "files/prose.txt", "documents": "line", "weight": 3},
    {"name": "notes", "train": "files/notes.jsonl", "field": "body", "weight": 1},
]
PROSE = {"train": "files/prose.txt", "documents": "line", "validation": 0.2}
CHATS = {"type": "chat", "train": "files/chats.jsonl", "validation": 0.2}
NGRAMS = {"context": 16, "embedding": {"type": "n-gram", "order": 3, "rows": 31}}
GRPO = {
    "type": "grpo",
    "reward": {"type": "correct", "field": "right", "match": "text"},
    "max_tokens": 2,
    "beta": 0.02,
}
SPECS = {
    "n-grams": SMALL | {"data": PROSE, "model": NGRAMS},
    "mixture": SMALL | {"data": {"type": "mixture", "sources": SOURCES, "validation": 0.2}},
    "tokens": SMALL
    | {"data": {"type": "tokens", "train": "files/ids.bin", "validation": 0.2}}
    | {"tokenizer": "byte"},
    "packed": SMALL | {"data": PROSE | {"pack": True}},
    "chat": SMALL | {"data": CHATS, "tokenizer": "byte"},
    "grpo": {
        "model": {"from": "base"},
        "data": CHATS | {"train": "files/questions.jsonl"},
        "objective": GRPO,
        "train": SMALL["train"],
    },
}
BASE = SPECS["chat"] | {"train": SMALL["train"] | {"steps": 150, "eval_every": 150}}
TRIAL = {
    "data": {"train": "files/corpus.txt", "validation": 0.05},
    "tokenizer": "char",
    "model": {"context": 16, "tie": True},
    "encoder": SMALL["encoder"],
    "optimizer": "adamw",
    "train": {"batch_size": 4, "device": "cpu"},
}
CANDIDATES = {"sgd": {"optimizer": "sgd"}, "twin": {}}
BUDGET = "5.8e9 FLOPs"
TASK = """task: animals
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/animals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "the {{who}}"
doc_to_choice: [mends, winds]
doc_to_target: does
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def answer(model):
    return [*model.score(PROBE).log_probs]


def resumed(name, spec):
    """To its end, in a copy of the stored folder. It names the data and the model it tunes."""
    named = {"data": spec["data"]} | ({"model": spec["model"]} if "from" in spec["model"] else {})
    return lmloom.train(named, name, resume=True, progress=False)


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_files():
    Path("files").mkdir()
    Path("files/prose.txt").write_text(TEXT)
    notes = [{"body": f"{what} {does} {who}"} for _, who, does, _, what in LINES]
    write_records("files/notes.jsonl", notes)
    ids = [token for line in TEXT.splitlines() for token in (*line.encode(), 256)]
    np.array(ids, "<u2").tofile("files/ids.bin")
    asked = [(f"{who} {does} {what}", "xy"[does == "mends"]) for _, who, does, _, what in LINES]
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": right}]
        for question, right in asked
    ]
    write_records("files/chats.jsonl", [{"messages": messages} for messages in turns])
    write_records("files/questions.jsonl", [{"prompt": q, "right": right} for q, right in asked])


def store_run(name, spec):
    with contextlib.suppress(lmloom.Interrupted):
        lmloom.train(spec | {"callback": [StopHalfway()]}, name)
    model, finished = lmloom.load(name), lmloom.train(spec)
    return {
        "stopped": answer(model),
        "history": model.history,
        "finished": answer(finished),
        "last": finished.history[-1]["validation"],
    }


def store_benchmark():
    import lmloom_harness

    Path("tasks").mkdir()
    Path("tasks/animals.yaml").write_text(TASK)
    rows = [{"who": "dyer", "does": does} for does in (0, 0, 0, 1)]
    write_records("tasks/animals.jsonl", rows)
    results = lmloom_harness.benchmark("base", "animals", include="tasks")["results"]
    shutil.rmtree("tasks")
    return results


def store_trial():
    """Of its folder, only what `compare` and `report` read is kept."""
    lines = np.random.default_rng(0).choice(sorted({*TEXT.split()}), (500, 12))
    Path("files/corpus.txt").write_text("".join(" ".join(words) + "\n" for words in lines))
    result = lmloom_analysis.trial(TRIAL, "trial", candidates=CANDIDATES, budget=BUDGET, jobs=1)
    largest = [candidate["sizes"][-1] for candidate in result["candidates"]]
    arms = [size[side] for size in largest for side in ("baseline", "candidate")]
    kept = {Path(run).resolve() for arm in arms for run in arm["runs"]}
    for manifest in [*Path("trial").resolve().rglob("manifest.json")]:
        if manifest.parent not in kept:
            shutil.rmtree(manifest.parent)
    for path in [Path("trial/report.html"), *Path("trial").rglob("latest.safetensors")]:
        path.unlink()
    return {
        "candidates": result["candidates"],
        "arms": [arm["validation"] for arm in lmloom_analysis.compare("trial")["arms"]],
    }


def main():
    write_files()
    lmloom.train(BASE, "base")
    expected = {name: store_run(name, spec) for name, spec in SPECS.items()}
    expected |= {"benchmark": store_benchmark(), "trial": store_trial()}
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
