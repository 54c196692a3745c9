"""Makes a trial, a campaign, and stopped runs of the parts that have a state of their own.
Run it once for a release, from an install that is not editable and in an empty folder with a
neutral name: `cd /runs && python studies.py`. Keep that folder as studies-X.Y."""

import json
import sys
from pathlib import Path

import numpy as np
import tomli_w

import lmloom_analysis

sys.path.insert(0, str(Path(__file__).parents[1]))
from releases import corpora
from releases.stored import TEXT

COPYING = {"type": "n-gram", "order": 3, "rows": 31, "reach": 64, "optimizer": "row-adam"}
HYBRID = {
    "width": 8,
    "heads": 1,
    "attention": ["gated-deltanet", "short-conv", "latent", {"window": 4, "gate": True}],
    "feed_forward": {"type": "moe", "experts": 3, "expansion": 0.5},
}
PLAIN = corpora.SMALL | {"data": corpora.PROSE}
SPECS = {
    "copying": PLAIN | {"model": {"context": 16, "embedding": COPYING}},
    "hybrid": PLAIN | {"encoder": HYBRID},
}
BASELINE = corpora.TRIAL | {
    "data": {"train": "files/corpus.txt", "validation": 0.2},
    "regularizer": [{"type": "label-smoothing", "epsilon": 0.6}],
}
CANDIDATE = "regularizer[0].epsilon=0"
STUDIES = {
    "trial": (lmloom_analysis.trial, ["9e9 FLOPs"]),
    "campaign": (lmloom_analysis.improve, ["5e10 FLOPs", "7e10 FLOPs"]),
}


def study(name):
    function, budgets = STUDIES[name]
    options = {"candidates": [CANDIDATE], "jobs": 1, "progress": False}
    return [function("baseline.toml", name, budget=budget, **options) for budget in budgets][-1]


def main():
    Path("files").mkdir()
    Path("files/prose.txt").write_text(TEXT)
    lines = np.random.default_rng(0).choice(sorted({*TEXT.split()}), (900, 12))
    Path("files/corpus.txt").write_text("".join(" ".join(words) + "\n" for words in lines))
    Path("baseline.toml").write_text(tomli_w.dumps(BASELINE))
    expected = {name: corpora.store_run(name, spec) for name, spec in SPECS.items()}
    expected |= {name: study(name) for name in STUDIES}
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for path in [*Path().rglob(".lock"), *Path().rglob("report.html")]:
        path.unlink()


if __name__ == "__main__":
    main()
