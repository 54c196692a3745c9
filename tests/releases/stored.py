"""Makes the folders that every later version must open. Run it once for each new format, from an
install that is not editable: `python tests/releases/stored.py tests/releases/format-N`."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import lmloom
import lmloom_analysis

TEXT = "".join(
    f"the {who} {does} the {what}\n"
    for who in ("weaver", "spinner", "dyer")
    for does in ("mends", "winds", "sells")
    for what in ("warp", "weft", "wool", "cloth")
)
TABLE = "text,label\n" + "".join(
    f"{x},{x.split()[1]}\n" for x in sorted(TEXT.splitlines(), key=len)
)
PROBE = "the dyer winds the weft"

PLAIN = {
    "data": {"train": {"text": TEXT}},
    "tokenizer": "word",
    "model": {"context": 8},
    "encoder": {"type": "transformer", "width": 8, "layers": 1},
    "train": {"steps": 8, "batch_size": 4, "eval_every": 2, "device": "cpu"},
}
SPECS = {
    "transformer": PLAIN | {"tokenizer": {"type": "bpe", "vocab_size": 270}},
    "lstm": PLAIN
    | {"tokenizer": "char", "encoder": {"type": "lstm", "width": 4}, "optimizer": "adamw"},
    "sparse": PLAIN | {"projection": "entmax", "regularizer": [{"type": "batch-norm"}]},
    "masked": PLAIN | {"objective": "mlm"},
    "classifier": PLAIN | {"data": {"type": "table", "train": {"text": TABLE}}},
}


class StopHalfway(lmloom.Callback):
    def on_step(self, progress):
        if progress.step == 5:
            os.kill(os.getpid(), signal.SIGINT)


def answer(model):
    if model.spec.task:
        return [*model.predict(PROBE)["probabilities"].values()]
    return [*model.score(PROBE).log_probs]


def main(folder):
    expected = {}
    for name, spec in SPECS.items():
        with contextlib.suppress(lmloom.Interrupted):
            lmloom.train(spec | {"callback": [StopHalfway()]}, folder / name)
        expected[name] = {
            "stopped": answer(lmloom.load(folder / name)),
            "finished": answer(lmloom.train(spec)),
        }
    lmloom_analysis.sweep(PLAIN, folder / "sweep", seeds=2)
    expected["sweep"] = lmloom_analysis.compare(folder / "sweep")["arms"][0]["validation"]
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
