"""Makes a stopped run with LoRA on conversations, in the first format that has a base. Run it in
an empty folder, from an install that is not editable: `python adapted.py FOLDER`."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import lmloom

TALKS = [
    {"prompt": who, "completion": what} for who in ("weaver", "dyer") for what in ("warp", "weft")
]
DATA = {
    "type": "chat",
    "train": {"text": "".join(json.dumps(each) + "\n" for each in TALKS)},
    "validation": 0,
}
BASE = {
    "data": DATA,
    "tokenizer": "byte",
    "encoder": {"width": 8, "layers": 1},
    "train": {"steps": 8},
}


class StopHalfway(lmloom.Callback):
    def on_step(self, progress):
        if progress.step == 3:
            os.kill(os.getpid(), signal.SIGINT)


def answer(model):
    return [*model.score("the dyer").log_probs]


def main(folder):
    lmloom.train(BASE, "base")
    spec = {"model": {"from": "base"}, "data": DATA, "adapter": [{"type": "lora", "rank": 2}]}
    spec["train"] = {"steps": 6, "weights": "bfloat16", "device": "cpu"}
    with contextlib.suppress(lmloom.Interrupted):
        lmloom.train(spec | {"callback": [StopHalfway()]}, folder / "lora")
    expected = {
        "stopped": answer(lmloom.load(folder / "lora")),
        "finished": answer(lmloom.train(spec)),
    }
    (folder / "expected.json").write_text(json.dumps({"lora": expected}, indent=1) + "\n")
    (folder / "lora/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
