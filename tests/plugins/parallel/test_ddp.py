"""Two processes on loopback, as torchrun starts them."""

import signal
import time
from pathlib import Path

import psutil
import pytest
import tomli_w

import lmloom
from support import MASKED, assert_same_checkpoints, sentences, tiny, train
from team import EXACT, NOISY, PPO, STOP, assert_alike, run_together, torchrun, write_inputs


@pytest.mark.slow
def test_two_processes_give_the_model_of_one():
    """One launch serves every case, as starting the processes is most of the cost."""
    write_inputs()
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
    assert_same_checkpoints("unbroken", "broken")


@pytest.mark.slow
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
