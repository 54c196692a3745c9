"""Two processes on loopback, as torchrun starts them."""

import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch

import lmloom
from lmloom._runtime.distributed import World
from support import (
    DROPOUT,
    ENCODERS,
    LINES,
    MASKED,
    SGD,
    assert_same_checkpoints,
    sentences,
    tiny,
    train,
)
from tasks import reviews

PARTS = '''
import attrs, os, signal, torch, lmloom

class Routed(torch.nn.Module):
    """Two experts that each serve some rows, and one that is always idle."""
    def __init__(self, width):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(3))
    def forward(self, x, layout):
        choice = (x[:, :1, :1] > 0).long()
        for index in choice.unique().tolist():
            x = torch.where(choice == index, self.experts[index](x), x)
        return x

@attrs.frozen
class Experts(lmloom.Part):
    kind = "feed_forward"
    def build(self, blueprint):
        return Routed(blueprint.width)

@attrs.frozen
class Stop(lmloom.Callback):
    at: int
    def on_step(self, progress):
        if progress.step == self.at:
            os.kill(os.getpid(), signal.SIGTERM)

@lmloom.hookimpl
def lmloom_register(registry):
    registry.add("feed_forward", "experts", Experts)
    registry.add("callback", "stop", Stop)
'''

SCRIPT = """
import atexit, contextlib, json, os, pathlib, lmloom

@atexit.register  # It runs after lmloom's own.
def list_threads():
    names = (each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm"))
    pathlib.Path(f"threads.{os.environ['RANK']}").write_text("".join(names))

for name, spec, resume in json.load(open("jobs.json")):
    with contextlib.suppress(lmloom.Interrupted):
        model = lmloom.train(spec, name, resume=resume, progress=False)
        with open(f"{name}.{os.environ['RANK']}", "w") as file:
            json.dump(sum(p.sum().item() for p in model.parameters()), file)
"""

PAIRS = [{"prompt": "a" * n, "chosen": "b" * (n % 4 + 1), "rejected": "c"} for n in range(1, 12)]
EXACT = {
    "mle": tiny(**SGD, regularizer=[{"type": "weight-decay"}]),
    "uneven": tiny(
        "a\nbbbbbbbbbbbb\ncc\n" * 9, **SGD, data=LINES, train={"batch_size": 3, "accumulate": 3}
    ),
    "one-row": tiny(**SGD, encoder=ENCODERS["gru"], train={"batch_size": 1}),
    "carried": tiny(**SGD, encoder=ENCODERS["lstm"], train={"batch_size": 5}),
    "experts": tiny(**SGD, encoder={"feed_forward": {"type": "experts"}}),
    "task": tiny(**SGD, data={"type": "table", "train": "reviews.csv"}, model={"context": 32}),
    "dpo": tiny(
        **SGD,
        data={"type": "preferences", "train": "pairs.jsonl"},
        model={"from": "base"},
        train={"batch_size": 3},
    ),
}
for key in ("tokenizer", "encoder"):
    del EXACT["dpo"][key]
PPO = {
    "model": {"from": "base"},
    "data": {"train": {"text": "a\nb\n" * 10}},
    "objective": {
        "type": "ppo",
        "reward": "task",
        "label": "good",
        "max_tokens": 2,
        "minibatches": 2,
    },
    "train": {"steps": 2, "batch_size": 3},  # One process has two updates to make, and one has one.
}
NOISY = tiny(encoder=ENCODERS["lstm"], regularizer=DROPOUT)
STOP = {"callback": [{"type": "stop", "at": 3}]}


def torchrun(*arguments, processes=2):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_together(jobs, processes=2):
    Path("jobs.json").write_text(json.dumps(jobs))
    Path("script.py").write_text(SCRIPT)
    launched = torchrun("script.py", processes=processes)
    errors = launched.communicate(timeout=300)[1]
    assert launched.returncode == 0, errors
    for rank in range(processes):  # A thread that outlives Python aborts it now and then.
        assert "gloo" not in Path(f"threads.{rank}").read_text()


def assert_alike(folder, expected):
    model = lmloom.load(folder, device="cpu")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)
    for ours, theirs in zip(model.history, expected.history, strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert ours.get("loss") == pytest.approx(theirs.get("loss"), abs=1e-4)
    numbers = {
        k: v for k, v in expected.summary["validation"].items() if isinstance(v, int | float)
    }
    assert {k: model.summary["validation"][k] for k in numbers} == pytest.approx(
        numbers, rel=1e-3, abs=1e-5
    )


def test_two_processes_give_the_model_of_one():
    """One launch serves every case, as starting the processes is most of the cost."""
    Path("parts.py").write_text(PARTS)
    Path("registry.toml").write_text('[plugins.mine]\nmodule = "parts.py"')
    Path("reviews.csv").write_text(reviews(40))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    Path("input.txt").write_text(sentences(3000))
    train(tiny(), "base")
    with pytest.raises(lmloom.Interrupted):
        train(EXACT["carried"] | STOP, "one-then-two")
    run_together(
        [
            *([name, spec, False] for name, spec in EXACT.items()),
            ["mlm", tiny(**MASKED, data={"train": "input.txt"}), False],
            ["ppo", PPO, False],
            ["one-then-two", EXACT["carried"], True],
            ["two-then-one", EXACT["carried"] | STOP, False],
            ["unbroken", NOISY, False],
            ["broken", NOISY | STOP, False],
            ["broken", NOISY, True],
        ]
    )
    for name, spec in EXACT.items():
        assert_alike(name, train(spec))
        assert Path(f"{name}.0").read_text() == Path(f"{name}.1").read_text()
    assert Path("ppo.0").read_text() == Path("ppo.1").read_text()
    masked = lmloom.load("mlm")
    assert masked.summary["validation"] == pytest.approx(masked.evaluate(), rel=1e-5)
    train(EXACT["carried"], "two-then-one", resume=True)
    for name in ("one-then-two", "two-then-one"):
        assert_alike(name, train(EXACT["carried"]))
    assert_same_checkpoints(Path("unbroken"), Path("broken"))


def test_if_one_process_dies_the_other_exits_and_the_run_resumes():
    Path("input.txt").write_text(sentences(200))
    spec = tiny(data={"train": "input.txt"}, train={"steps": 100_000, "save_every": 2})
    Path("model.toml").write_text(tomli_w.dumps(spec))
    launched = torchrun("-m", "lmloom", "train", "model.toml", "--out=run")
    while not Path("run/latest.safetensors").exists():
        assert launched.poll() is None
        time.sleep(0.05)
    workers = sorted(psutil.Process(launched.pid).children(), key=lambda w: w.environ()["RANK"])
    workers[1].send_signal(signal.SIGKILL)
    errors = launched.communicate(timeout=120)[1]
    assert errors.count("Training ") == 1
    assert "another process of this run has stopped" in errors
    assert not any(worker.is_running() for worker in workers)
    steps = lmloom.read_run("run")["history"][-1]["step"] + 12
    assert train({}, "run", overrides={"train.steps": steps}, resume=True).summary["steps"] == steps


@pytest.mark.parametrize(("rows", "group", "size"), [(5, 1, 2), (5, 1, 3), (1, 1, 2), (6, 2, 2)])
def test_the_shares_hold_each_group_once(rows, group, size):
    shares = [[*range(rows)][World(rank, size).shard(rows, group)] for rank in range(size)]
    assert [row for share in shares for row in share] == [*range(rows)]
    assert all(len(share) % group == 0 for share in shares)
