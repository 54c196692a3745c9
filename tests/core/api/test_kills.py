"""Training is killed outright, again and again."""

import json
import os
from pathlib import Path

import pytest

from support import DROPOUT, ENCODERS, assert_same_checkpoints, python, tiny, train

KILLS = int(os.environ.get("LMLOOM_KILLS", 6))

# It forks, so that the runs share one start-up. Each saves at every step, so many die in a save.
SCRIPT = """
import json, os, random, signal, sys, time, lmloom, torch
torch.set_num_threads(1)
spec, kills = json.loads(sys.argv[1]), int(sys.argv[2])
lmloom.train(spec, "unbroken", progress=False)
start = time.perf_counter()
lmloom.train(spec, "timed", progress=False)
seconds, draw, states = time.perf_counter() - start, random.Random(0), []
while len(states) < kills:
    folder = f"run{len(states)}"
    if not (child := os.fork()):
        lmloom.train(spec, folder, overwrite=True, progress=False)
        os._exit(0)
    while not os.path.exists(folder):
        time.sleep(0.001)
    time.sleep(draw.uniform(0, seconds))
    os.kill(child, signal.SIGKILL)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        os.rename(folder, f"survivor{child}")
        continue
    saving = any(name.startswith(".") and name != ".lock" for name in os.listdir(folder))
    try:
        opened = lmloom.load(folder).score("a").tokens == 2
    except lmloom.LmloomError:
        assert not os.path.exists(f"{folder}/latest.safetensors")
        opened = False
    lmloom.train(spec, folder, resume=True, progress=False)
    states.append([saving, opened])
print(json.dumps(states))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_run_opens_and_resumes_to_the_unbroken_one():
    pace = {"steps": 8, "save_every": 1, "eval_every": 3}
    spec = tiny("ab" * 200, encoder=ENCODERS["lstm"], regularizer=DROPOUT, train=pace)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    states = json.loads(python("-c", SCRIPT, json.dumps(spec), KILLS, env=environment))
    for number in range(KILLS):
        assert_same_checkpoints(Path("unbroken"), Path(f"run{number}"))
    print(f"{sum(saving for saving, _ in states)} died in a save")
    assert any(opened for _, opened in states)


def test_a_save_that_was_cut_off_leaves_no_trace():
    train(tiny(), "run")
    Path("run/.drafts").mkdir()
    Path("run/.drafts/latest.safetensors").write_bytes(b"half a checkpoint")
    assert train(tiny(train={"steps": 8}), "run", resume=True).summary["steps"] == 8
    assert not Path("run/.drafts").exists()
