"""A run is the one that was asked for, and an absurd request is refused at once."""

import shutil
import threading
from pathlib import Path

import attrs
import psutil
import pytest
import torch

import lmloom
from support import DROPOUT, project, scrambled, tiny, train


def test_the_budget_flag_wins_over_the_steps_of_the_spec_and_resumes(cli):
    command = ["train", "model.toml", "--budget=640 tokens", "--out=run", "--json"]
    assert cli(*command)[0]["tokens"] == 640
    assert cli(*command, "--resume")[0]["tokens"] == 640
    assert cli("check", "run/spec.toml", "--budget=128 tokens", "--json")[0]["plan"]["steps"] == 2


def test_a_flag_and_a_setting_may_not_disagree(cli):
    flags = ["check", "model.toml", "--preset=lstm"]
    assert "preset is given by its own flag" in cli(*flags, "--set=preset=llama", status=2)
    cli(*flags, "--set=preset=lstm")


def test_a_bare_resume_keeps_the_loggers_until_it_is_told_to_drop_them(cli):
    hook = "class Log(lmloom.Callback):\n    def on_step(self, p): lmloom.report('seen', 1.0)\n"
    hook += "@lmloom.hookimpl\ndef lmloom_register(registry): registry.add('callback', 'log', Log)"
    project(code=f"import lmloom\n{hook}")
    cli("train", "model.toml", "--set=callback=['log']", "--out=run")
    for steps, flags, kept in [(7, [], [{"type": "log"}]), (8, ["--set=callback=[]"], [])]:
        cli("train", "--out=run", "--resume", f"--set=train.steps={steps}", *flags)
        run = lmloom.read_run("run")
        assert run["spec"]["callback"] == kept
        assert any("seen" in row for row in run["history"] if row["step"] == steps) == bool(kept)


@attrs.frozen
class Halving(lmloom.Callback):
    changes_training = True

    def on_gradients(self, progress):
        for parameter in progress.model.parameters():
            parameter.grad /= 2


@pytest.mark.parametrize(("first", "then"), [([Halving], []), ([], [Halving])])
def test_a_callback_that_changes_training_cannot_come_or_go_on_resuming(first, then):
    train(tiny(callback=first, train={"steps": 1}), "run")
    with pytest.raises(lmloom.LmloomError, match="callback was"):
        train(tiny(callback=then), "run", resume=True)
    assert train(tiny(callback=first, train={"steps": 2}), "run", resume=True).summary["steps"] == 2


@pytest.mark.parametrize(
    ("tables", "place"),
    [
        ({"tokenizer": "BYTE"}, "tokenizer.type"),
        ({"regularizer": "DROPOUT"}, "regularizer[0].type"),
        ({"regularizer": {"type": "DROPOUT"}}, "regularizer[0].type"),
    ],
)
def test_a_wrong_name_is_not_blamed_on_the_preset(tables, place):
    with pytest.raises(lmloom.SpecError) as raised:
        lmloom.check(tiny(**tables))
    assert raised.value.problems[0].startswith(f"{place}: no ")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("generate run --samples=1000000000", "--samples"),
        ("generate run --decoder=beam --set=width=10000000", "at most 4,096"),
        ("generate run --decoder=beam --set=length_penalty=1e6", "at most 10"),
        ("check model.toml --set=tokenizer=bpe --set=tokenizer.vocab_size=1000000000", "at most"),
        ("check model.toml --set=train.epochs=1e308", "train.epochs"),
        ("check model.toml --set=train.batch_size=100000000", "train.batch_size"),
        ("train model.toml --out=run --set=train.accumulate=100000000", "train.accumulate"),
    ],
)
def test_an_absurd_size_is_refused(cli, command, cause):
    assert cause in cli(*command.split(), status=2)


def test_a_batch_that_cannot_fit_is_refused_before_it_is_made(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=10**7)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(lmloom.LmloomError, match=r"a step of 4,000 rows.*Lower train.batch_size"):
        train(tiny(train={"batch_size": 4000, "steps": 1}))


def test_a_thread_that_finishes_first_leaves_the_model_in_evaluation_mode_for_the_other():
    model, modes = scrambled(tiny(regularizer=DROPOUT)).train(), []
    second_is_in, first_is_out = threading.Event(), threading.Event()
    second = threading.Thread(target=model.score, args=["b"])

    def meet(module, _):
        if threading.current_thread() is second:
            second_is_in.set()
            first_is_out.wait(60)
            modes.append(module.training)
        elif not second_is_in.is_set():
            second.start()
            second_is_in.wait(60)

    model.encoder.register_forward_pre_hook(meet)
    model.score("a")
    first_is_out.set()
    second.join()
    assert modes == [False]
    assert all(module.training for module in model.modules())


def test_eight_threads_generate_from_a_model_in_training_mode():
    model, found = scrambled(tiny(regularizer=DROPOUT)).train(), []

    def write():
        found.append(model.generate("the", max_tokens=6, temperature=0).ids)

    threads = [threading.Thread(target=write) for _ in range(8)]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert all(module.training for module in model.modules())
    assert found == [model.eval().generate("the", max_tokens=6, temperature=0).ids] * 8


def test_what_a_kill_left_among_the_checkpoints_is_cleared():
    train(tiny(train={"keep": 1, "steps": 1}), "run")
    for name in (".discarded", ".draft"):
        shutil.copytree("run/checkpoints/step-1", f"run/checkpoints/{name}")
    train(tiny(train={"keep": None, "steps": 2}), "run", resume=True)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-1"]


def test_a_penalty_from_a_callback_stops_the_run():
    class Late(lmloom.Callback):
        def on_gradients(self, progress):
            lmloom.report("size", torch.ones(()), weight=0.1)

    with pytest.raises(lmloom.LmloomError, match=r'"size" .* too late'):
        train(tiny(callback=[Late]))


def test_a_callback_may_run_a_model_that_has_a_penalty():
    class Penalised(lmloom.get("projection", "softmax")):
        def loss(self, logits, targets):
            lmloom.report("size", logits.square().mean(), weight=0.1)
            return super().loss(logits, targets)

    class Peeking(lmloom.Callback):
        def on_start(self, progress):
            progress.model.spec.projection.loss(torch.ones(1, 3), torch.tensor([0]))

    assert train(tiny(projection=Penalised, callback=[Peeking])).summary["steps"] == 6


def test_a_file_is_not_evaluated_while_an_evaluator_that_might_read_it_is_broken():
    hook = "def lmloom_register(registry): registry.add('evaluator', 'mine', 'nowhere:Mine')"
    project(code=f"import lmloom\n@lmloom.hookimpl\n{hook}")
    Path("other.txt").write_text("the dog barks")
    with pytest.raises(lmloom.LmloomError, match=r'evaluator "mine".*\[plugins.mine\]'):
        lmloom.build(tiny()).evaluate("other.txt")
