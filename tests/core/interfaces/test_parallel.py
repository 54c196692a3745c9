"""`parallel` as a kind of part: one of an outsider's, and runs without any."""

import re
import shutil
from pathlib import Path

import attrs
import pytest

import lmloom
from releases import adapted
from support import PressControlC, assert_same_checkpoints, tiny, train
from team import EXACT, NOISY, STOP, assert_alike, run_together, write_inputs

WITHOUT = "[plugins.parallel]\nenabled = false"


def under(parallel, spec):
    return spec | {"train": spec["train"] | {"parallel": parallel}}


@attrs.frozen
class Buckets(lmloom.Parallel):
    size: int = 1

    def build(self, launch):
        raise NotImplementedError("a single process does without it")

    def conflicts(self, spec):
        if spec.train.recompute:
            yield "it cannot recompute"


@pytest.mark.slow
def test_the_part_on_its_page_gives_the_model_of_one_process_and_resumes_exactly(repository):
    page = (repository / "docs/plugins/parallel.md").read_text()
    code, spec = (re.search(rf"```{tag}\n(.*?)```", page, re.S)[1] for tag in ("python", "toml"))
    write_inputs()
    Path("page.py").write_text(code)
    Path("model.toml").write_text(spec)
    with Path("registry.toml").open("a") as registry:
        registry.write(f'\n[plugins.page]\nmodule = "page.py"\n{WITHOUT}')
    name = lmloom.check("model.toml", overrides={"tokenizer": "byte"})["spec"]["train"]["parallel"]

    cases = {key: EXACT[key] for key in ("mle", "uneven", "one-row", "experts")}
    jobs = [[key, spec, False] for key, spec in cases.items()]
    jobs += [["unbroken", NOISY, False], ["broken", NOISY | STOP, False], ["broken", NOISY, True]]
    run_together([[key, under(name, spec), resume] for key, spec, resume in jobs])
    for key, spec in cases.items():
        assert_alike(key, train(spec))
    assert_same_checkpoints("unbroken", "broken")


def test_a_run_resumes_with_other_options_or_another_part_and_opens_without_any():
    for step, parallel in enumerate([Buckets(), Buckets(2), "fsdp"], 1):
        with pytest.raises(lmloom.Interrupted):
            train(under(parallel, tiny(callback=[PressControlC(step)])), "run", resume=True)
    train(tiny(), "run", resume=True)
    assert lmloom.read_run("run")["spec"]["train"]["parallel"] == {"type": "fsdp"}
    Path("registry.toml").write_text(WITHOUT)
    assert lmloom.load("run").evaluate({"text": "the dog"})["loss"] > 0


def test_a_misspelt_name_and_a_conflict_are_refused_in_one_process_too():
    with pytest.raises(lmloom.SpecError, match='Did you mean "fsdp"'):
        lmloom.check(under("fdsp", tiny()))
    with pytest.raises(lmloom.SpecError, match=r"train\.parallel.*it cannot recompute"):
        lmloom.check(under(Buckets(), tiny(train={"recompute": True})))


def test_a_stored_run_that_says_ddp_resumes_without_the_plugin(repository):
    shutil.copytree(repository / "tests/releases/adapted-2/lora", "run")
    assert 'parallel = "ddp"' in Path("run/spec.toml").read_text()
    Path("registry.toml").write_text(WITHOUT)
    train({"data": adapted.DATA}, "run", resume=True)
    assert lmloom.read_run("run")["finished"]


def test_several_processes_without_a_part_say_what_to_install(monkeypatch):
    Path("registry.toml").write_text(WITHOUT)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(lmloom.World, "all_gather", lambda world, value: [value, value])
    with pytest.raises(lmloom.LmloomError, match="install lmloom-parallel"):
        train(tiny())


@pytest.mark.parametrize(("rows", "group", "size"), [(5, 1, 2), (5, 1, 3), (1, 1, 2), (6, 2, 2)])
def test_the_shares_hold_each_group_once(rows, group, size):
    shares = [[*range(rows)][lmloom.World(rank, size).shard(rows, group)] for rank in range(size)]
    assert [row for share in shares for row in share] == [*range(rows)]
    assert all(len(share) % group == 0 for share in shares)
