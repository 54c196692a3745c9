"""No moment of a save, no link and no second writer costs a run or a file."""

import json
import os
import stat
from pathlib import Path

import pytest

import lmloom
from lmloom_analysis import sweep
from support import DROPOUT, ENCODERS, assert_same_checkpoints, python, scrambled, slow, tiny, train

FILES = {"best.safetensors", "latest.safetensors", "manifest.json", "metrics.jsonl"}
FILES |= {"spec.toml", "tokenizer.json", ".lock"}

# Each child dies just before its nth change to the folder, which Python's audit hooks announce.
DYING = """
import itertools, json, os, shutil, sys, lmloom, torch
torch.set_num_threads(1)
old, new, how, ending = *map(json.loads, sys.argv[1:3]), *sys.argv[3:]
train = lambda spec, out, **options: lmloom.train(spec, out, progress=False, **options)
before, after, outcomes = train(old, "old"), train(new, None), []

def die_at(moment):
    count = itertools.count()
    def hook(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (changes or writes) and "tokens" not in str(arguments[0]) and next(count) == moment:
            if ending == "kill":
                os._exit(9)
            raise KeyboardInterrupt
    sys.addaudithook(hook)

for moment in itertools.count():
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("old", "run")
    if not (child := os.fork()):
        die_at(moment)
        try:
            if how == "save":
                after.save("run", overwrite=True)
            else:
                train(new, "run", overwrite=True)
        except KeyboardInterrupt:
            os._exit(9)
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        break
    score = lmloom.load("run").score("ab")
    lmloom.read_run("run")
    outcomes.append(["old", "new"][[before.score("ab"), after.score("ab")].index(score)])
    if how == "train":
        spec, model = (old, before) if outcomes[-1] == "old" else (new, after)
        assert train(spec, "run", resume=True).score("ab") == model.score("ab")
        assert [name for name in os.listdir("run") if name[0] == "."] in ([], [".lock"])
print(" ".join(outcomes))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "ending"), [("train", "kill"), ("save", "kill"), ("train", "ctrl-c")]
)
def test_a_death_at_any_file_operation_of_an_overwrite_leaves_a_run(how, ending):
    pace = {"steps": 1}
    old = tiny("ab" * 50, tokenizer="char", encoder={"type": "gru", "width": 4}, train=pace)
    new = tiny("abc" * 50, tokenizer="char", encoder={"type": "lstm", "width": 3}, train=pace)
    outcomes = python("-c", DYING, json.dumps(old), json.dumps(new), how, ending).split()
    assert outcomes == sorted(outcomes, reverse=True)
    assert min(outcomes.count("old"), outcomes.count("new")) > 5


KILLS = int(os.environ.get("LMLOOM_KILLS", 6))

# It forks, so that the runs share one start-up. Each saves at every step, so many die in a save.
KILLING = """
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
    states = json.loads(python("-c", KILLING, json.dumps(spec), KILLS, env=environment))
    for number in range(KILLS):
        assert_same_checkpoints(Path("unbroken"), Path(f"run{number}"))
    print(f"{sum(saving for saving, _ in states)} died in a save")
    assert any(opened for _, opened in states)


@pytest.mark.parametrize(
    "name", [".spec.toml", ".best.safetensors", ".lock", ".drafts", ".committed", "metrics.jsonl"]
)
@pytest.mark.parametrize("target", ["mine/spec.toml", slow("mine")])
def test_nothing_is_written_through_a_link(name, target):
    train(tiny(), "run")
    Path("mine").mkdir()
    Path("mine/spec.toml").write_text("precious")
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to(Path(target).absolute())
    train(tiny(train={"steps": 8}), "run", **{"resume" if name[0] == "." else "overwrite": True})
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {
        "spec.toml": "precious"
    }
    assert lmloom.load("run").summary["steps"] == 8


def test_a_sweep_writes_through_no_link():
    sweep(tiny(), "grid", progress=False)
    train(tiny(seed=7), "mine")
    Path("notes").write_text("precious")
    Path("grid/.sweep.json").symlink_to("../notes")
    Path("grid/seed=1").symlink_to("../mine")
    runs = sweep(tiny(train={"steps": 2}), "grid", seeds=2, overwrite=True, progress=False)
    assert [run["state"] for run in runs] == ["trained", "failed"]
    assert (Path("notes").read_text(), lmloom.load("mine").spec.seed) == ("precious", 7)


def test_a_second_sweep_is_told_to_wait():
    class Intruder(lmloom.Callback):
        def on_start(self, progress):
            with pytest.raises(lmloom.LmloomError, match=r"another sweep.*Wait"):
                sweep(tiny(), "grid", seeds=2, progress=False)

    (run,) = sweep(tiny(callback=[Intruder()]), "grid", progress=False)
    assert run["state"] == "trained"
    assert len(json.loads(Path("grid/sweep.json").read_text())["runs"]) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_follows_the_umask(umask, mode):
    before = os.umask(umask)
    try:
        train(tiny(), "run")
        scrambled(tiny()).save("saved")
    finally:
        os.umask(before)
    paths = [*Path("run").glob("[!.]*"), *Path("saved").glob("[!.]*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {mode}


@pytest.mark.parametrize("steps", [6, 8])
def test_the_next_run_clears_drafts_and_no_other_hidden_file(steps):
    train(tiny(), "run")
    Path("run/.drafts").mkdir()
    for name in (".drafts/.tmpAb3dE9", ".drafts/latest.safetensors", ".gitignore"):
        Path("run", name).write_text("half")
    assert train(tiny(train={"steps": steps}), "run", resume=True).summary["steps"] == steps
    assert {*os.listdir("run"), ".lock"} == FILES | {".gitignore"}
