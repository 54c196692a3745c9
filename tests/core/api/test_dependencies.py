"""A run knows which weights the names of other models meant."""

import shutil
from pathlib import Path

import attrs
import pytest

import lmloom
from lmloom_analysis import compare, sweep
from support import scrambled, tiny, train
from tasks import from_model

CHANGED = "base has changed since this run began"
LONGER = {"resume": True, "overrides": {"train.steps": 4}}


def save_base(seed=0):
    scrambled(tiny(seed=seed)).save("base", overwrite=True)


def dpo():
    return from_model("base", "preferences", train={"steps": 2, "device": "cpu"})


@attrs.frozen
class Committee(lmloom.get("objective", "mle")):
    """An outside part, which opens its models as any would."""

    members: tuple[lmloom.ModelName, ...] = ()

    def set_up(self, model):
        for name in self.members:
            lmloom.load(name)


@pytest.mark.parametrize(
    "spec",
    [
        dpo,
        lambda: tiny(objective={"type": "kl", "teacher": "base"}, train={"steps": 2}),
        lambda: tiny(objective=Committee(members=("base",)), train={"steps": 2}),
    ],
)
def test_resuming_names_the_model_that_has_changed(spec):
    save_base()
    train(spec(), "run")
    save_base(seed=1)
    with pytest.raises(lmloom.LmloomError, match=CHANGED):
        train(spec(), "run", **LONGER)
    save_base()
    assert train(spec(), "run", **LONGER).summary["steps"] == 4


def test_eval_does_too_while_the_model_still_writes():
    save_base()
    model = train(dpo(), "run")
    model.save("copy")
    save_base(seed=1)
    for each in (model, lmloom.load("run"), lmloom.load("copy")):
        with pytest.raises(lmloom.LmloomError, match=CHANGED):
            each.evaluate()
        assert each.generate("a", max_tokens=1, seed=0).ids


def test_a_hub_folder_is_known_by_its_weights():
    from hub import save_random

    model = save_random("gpt2")
    train(dpo() | {"model": {"from": "hf:hub"}}, "run")
    assert lmloom.load("run").evaluate()["examples"] == 20
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained("hub")
    with pytest.raises(lmloom.LmloomError, match="hub has changed"):
        lmloom.load("run").evaluate()


def test_a_plain_fine_tune_needs_its_base_no_more():
    save_base()
    spec = {"data": tiny()["data"], "model": {"from": "base"}, "train": {"steps": 2}}
    train(spec, "run")
    save_base(seed=1)
    assert train(spec, "run", **LONGER).summary["steps"] == 4


def test_a_teacher_may_move():
    save_base()
    train(tiny(objective={"type": "kl", "teacher": "base"}, train={"steps": 2}), "run")
    Path("shelf").mkdir()
    shutil.move("base", "shelf")
    assert (
        train(tiny(objective={"teacher": "shelf/base"}), "run", resume=True).summary["steps"] == 6
    )


@pytest.mark.slow
def test_a_sweep_trains_again_after_its_base_and_compare_tells_the_two_apart():
    save_base()
    assert [sweep(dpo(), "grid", progress=False)[0]["state"] for _ in "ab"] == ["trained", "kept"]
    train(dpo(), "before")
    save_base(seed=1)
    assert sweep(dpo(), "grid", overwrite=True, progress=False)[0]["state"] == "trained"
    train(dpo() | {"seed": 1}, "after")
    assert [arm["seeds"] for arm in compare(["before", "after"])["arms"]] in (
        [[0], [1]],
        [[1], [0]],
    )
