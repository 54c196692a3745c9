"""Kept checkpoints, and the runs that branch from them."""

import os
from pathlib import Path

import pytest

import lmloom
from support import DROPOUT, PressControlC, interrupt, slow, tiny, train

pytestmark = pytest.mark.filterwarnings("ignore:.*in memory")


def spec(steps, schedule="constant", **options):
    every = {"eval_every": 2, "save_every": 2}
    return tiny(regularizer=DROPOUT, schedule=schedule, train={"steps": steps, **every, **options})


def kept(run="run"):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


def same(one, other):
    first, second = (lmloom.load(each, checkpoint="latest").state_dict() for each in (one, other))
    return all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize("links", [True, slow(False)])
def test_the_last_checkpoints_are_kept_and_each_is_the_model_of_its_step(links, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    train(spec(12, keep=3), "run")
    assert kept() == ["step-10", "step-12", "step-8"]
    train(spec(8), "short")
    assert same("run/checkpoints/step-8", "short")
    assert not same("run/checkpoints/step-10", "short")
    assert lmloom.load("run/checkpoints/step-8").summary["steps"] == 8
    assert lmloom.check(spec(8, keep=3))["experiment"] == lmloom.read_run("short")["experiment"]


def test_they_survive_a_resume_and_go_with_the_run_that_is_replaced():
    interrupt(spec(8, keep=9), "run", at=3)
    train(spec(8), "run", resume=True)
    assert kept() == ["step-2", "step-3", "step-4", "step-6", "step-8"]
    Path("run/checkpoints/notes.txt").write_text("mine")
    train(spec(2, keep=9), "run", overwrite=True)
    assert kept() == ["notes.txt", "step-2"]


def test_a_branch_that_decays_early_is_the_run_that_was_planned_so():
    train(spec(12, keep=9), "run")
    decay = {"type": "linear", "warmup": 0, "decay": 0.4}
    stopping = spec(10, decay) | {"callback": [PressControlC(8)]}
    with pytest.raises(lmloom.Interrupted):
        train(stopping, "branch", branch="run/checkpoints/step-6")
    branch = train(spec(10, decay), "branch", branch="run/checkpoints/step-6", resume=True)
    planned = train(spec(10, decay), "planned")
    assert same("branch", "planned")
    assert not same("branch", "run/checkpoints/step-10")
    assert branch.summary == planned.summary


def test_a_branch_that_never_improves_has_a_best_of_its_own():
    worsening = {"optimizer": {"type": "sgd", "lr": 30}}
    train(spec(6) | worsening, "run")
    model = train(spec(6) | worsening, "branch", branch="run")
    assert model.summary["validation"] == model.evaluate()


def test_what_cannot_be_branched_is_refused(cli):
    cli("train", "model.toml", "--out", "run", "--set", "train.keep=1")
    lmloom.load("run").save("saved")
    for flags, message in [
        (["run", "--out", "b", "--set", "optimizer.lr=1"], "cannot branch from run:\n  optimizer"),
        (["run/checkpoints/step-6", "--out", "run", "--overwrite"], "a folder of its own"),
        (["saved", "--out", "b"], "no checkpoint to go on from"),
        (["nowhere", "--out", "b"], "is not a run"),
    ]:
        assert message in cli("train", "--branch", *flags, status=2)
    assert kept() == ["step-6"]
