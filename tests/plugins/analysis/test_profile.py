"""The profile of a trial, and the outlook that follows from it."""

import copy
import math
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import lmloom
from lmloom_analysis import Probe, probes
from lmloom_analysis.trials import display
from lmloom_analysis.trials.outlook import outlook_of
from lmloom_analysis.trials.planner import Planner
from lmloom_analysis.trials.profile import compared
from support import sentences, tiny, train
from worlds import THREE_SIZES


@attrs.frozen
class Seeds(Probe):
    """It needs no model."""

    seeds = 3

    def measure(self, run):
        return run.spec["seed"] + run.spec["optimizer"]["eps"] * 1e9


class Dear(Seeds):
    def cost(self, tokens):
        return 5


class Broken(Seeds):
    def measure(self, run):
        raise KeyError("<b>")


class Absent(Seeds):
    def applies(self, spec):
        return "task" in spec


@pytest.mark.slow
def test_a_users_probes_join_the_profile_within_a_third_of_the_budget(world):
    result = world.trial(budget=THREE_SIZES, profile=[Seeds, Dear, Broken, Absent])
    ((name, entry),) = result["candidates"][0]["profile"].items()
    assert (name, entry["baseline"], entry["candidate"]) == ("Seeds", 12, 3)
    assert entry["verdict"] == "better"
    assert "The budget left no room for Dear in the profile." in result["notes"]
    assert any("has no Broken: KeyError" in note for note in result["notes"])
    page = Path("trial/report.html").read_text()
    assert ("The profile</h2>" in page, "<b>'" in page) == (True, False)


class Cheap(Seeds):
    priority = 1

    def cost(self, tokens):
        return 0.01


class Sizeable(Seeds):
    def cost(self, tokens):
        return 1


@pytest.mark.slow
def test_a_tight_budget_keeps_the_first_probes_and_is_not_spent_again(world):
    options = {"sizes": [{"train.steps": 200}], "profile": [Cheap, Sizeable, Absent]}
    flops = world.trial(out="sized", sizes=options["sizes"])["plan"]["sizes"][0]["flops"]
    for _ in range(2):  # The arms take 25 runs, and Sizeable would take 6.
        result = world.trial(budget=f"{28 * flops} FLOPs", **options)
        assert [*result["candidates"][0]["profile"]] == ["Cheap"]
        assert "The budget left no room for Sizeable in the profile." in result["notes"]
        assert "The profile of idea has no Absent: it does not apply." in result["notes"]
    result = world.trial(budget=f"{60 * flops} FLOPs", **options)
    assert [*result["candidates"][0]["profile"]] == ["Cheap", "Sizeable"]
    result = world.trial(budget=f"{20 * flops} FLOPs", **options | {"profile": [Cheap]})
    assert [*result["candidates"][0]["profile"]] == ["Cheap"]


@pytest.mark.slow
def test_arms_that_would_be_scored_on_other_tokens_get_no_figure_in_context(world):
    result = world.trial({"idea": {"train.window": 8}}, "3e10 FLOPs", profile=["in_context"])
    note = "The profile of idea has no in_context: the arms differ in train.window."
    assert (result["candidates"][0]["profile"], note in result["notes"]) == ({}, True)


class Decay(Seeds):
    def measure(self, run):
        return run.spec["optimizer"]["weight_decay"]


@pytest.mark.slow
def test_a_probe_sees_all_that_was_tuned(world):
    key = "optimizer.weight_decay"
    options = {"overrides": {key: 0.1}, "tune": [key], "profile": [Decay]}
    (idea,) = world.trial(budget="5e10 FLOPs", **options)["candidates"]
    tuned = idea["sizes"][-1]["candidate"]["tuned"][key]["value"]
    assert idea["profile"]["Decay"]["candidate"] == pytest.approx(tuned) != 0.1


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ([type("Odd", (Seeds,), {"direction": "max"})], "Odd.direction is"),
        ([type("Odd", (Seeds,), {"size": "large"})], "Odd.size is"),
        ([type("Odd", (Seeds,), {"seeds": 0})], "Odd.seeds is"),
        ([probes.Longer(times=2), probes.Longer(times=8)], 'two probes are named "longer"'),
    ],
)
def test_a_probe_that_would_be_misread_is_refused(world, asked, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        world.trial(profile=asked)


def test_a_probe_has_a_verdict_by_its_interval_or_by_its_margin():
    def verdict(probe, ours, theirs):
        return compared(probe, ours, theirs).get("verdict")

    assert verdict(probes.Longer(), [2, 2, 2], [2.1, 2.11, 2.09]) == "worse"
    assert verdict(probes.Longer(), [2, 2, 2], [2.1, 1.9, 2.2]) == "unclear"
    assert verdict(probes.Longer(), [2, 2, 2], [1, None, 1]) == "worse"
    assert verdict(probes.Longer(), [2, None, 2], [0, 0, 0]) == "better"
    assert verdict(probes.TokensPerSecond(), [9, 9, 9], [20, 21, 22]) == "better"
    assert verdict(probes.Recall(), [0.6], [0.9]) == "same"
    assert verdict(probes.Recall(), [0.6], [2.9]) == "worse"
    assert verdict(probes.CacheBytes(), [10], [20]) is None


@attrs.frozen
class Run:
    """A `ProbeRun` of a plain spec."""

    given: dict
    room: float = 10

    @property
    def spec(self):
        return lmloom.check(self.given)["spec"]

    def model(self, overrides=None):
        return lmloom.train(self.given, overrides=overrides, progress=False)

    def loss(self, overrides=None):
        return self.model(overrides).summary["validation"]["loss"]


@pytest.mark.parametrize(
    "data",
    [
        {"train": "train.txt", "validation": "held.txt"},
        {"train": {"text": ["ab" * 540]}, "validation": "held.txt"},
        {"train": "both.txt", "validation": 0.5, "held_out_from": "end"},
        {"type": "tokens", "train": "train.bin", "validation": "held.bin"},
    ],
)
def test_the_tokens_in_context_are_those_of_a_rare_pair_that_has_come_before(data):
    Path("train.txt").write_text("ab" * 540)
    Path("held.txt").write_text("abab-xyxy" * 120)
    Path("both.txt").write_text("ab" * 540 + "abab-xyxy" * 120)
    for name in ("train", "held"):
        ids = lmloom.get("tokenizer", "byte")().encode(Path(f"{name}.txt").read_text())
        np.array(ids, np.uint16).tofile(f"{name}.bin")
    run = Run(tiny(data=data, tokenizer="byte", model={"context": 9}, train={"steps": 2}))
    model = run.model()
    row = torch.tensor([model.tokenizer.encode("abab-xyxya")])
    with torch.no_grad():
        log_probs = model.log_probs(model.advance(row[:, :-1])[0][0])
    assert probes.InContext().measure(run) == pytest.approx(-log_probs[7, row[0, 8]].item())


def test_the_other_probes_measure_what_they_say():
    encoder = {"type": "transformer", "width": 8, "layers": 1, "heads": 1}
    given = tiny(encoder=encoder, model={"context": 8}, train={"steps": 2})
    run, rate = Run(given), lmloom.check(given)["spec"]["optimizer"]["lr"]
    assert probes.Longer().measure(run) == run.loss({"train.steps": 8})
    assert probes.Longer().measure(Run(given, room=3)) is None
    high = [run.loss({"optimizer.lr": times * rate}) for times in (3, 10)]
    assert probes.LRSensitivity().measure(run) == pytest.approx(sum(high) / 2 - run.loss())
    assert probes.CacheBytes().measure(run) == 2 * 8 * 8 * 4 + 8  # keys, values and a position
    assert probes.LongerContext().measure(run) == run.model().evaluate(context=32)["bits_per_byte"]
    learned = Run(given | {"encoder": encoder | {"positions": "learned"}})
    assert probes.LongerContext().measure(learned) is None


@pytest.mark.slow
def test_recall_tells_attention_from_a_short_window():
    def loss(**attention):
        encoder = {"type": "transformer", "width": 32, "layers": 2, "attention": attention}
        run = Run(tiny(encoder=encoder, optimizer={"type": "muon", "lr": 0.04}, train={"steps": 1}))
        return probes.Recall().measure(run)

    assert loss() < 1.2 < 2.5 < loss(window=2)


def test_the_rows_of_repeats_come_round():
    data = lmloom.get("data", "repeats")(rows=50, length=12, periods=(2, 5))
    rows = [*data.read([])]
    assert (len(rows), rows) == (50, [*data.read([])])
    for row in rows:
        period = len(set(row))
        assert (2 <= period <= 5, row) == (True, (row[:period] * 6)[:12])


def judged(verdict="better", first=-0.04, last=-0.03, longer=-0.03, half=0.005, **changes):
    def size(mean, flops):
        difference = {"mean": mean, "low": mean - half, "high": mean + half}
        return {"difference": difference, "flops": flops, "baseline": runs}

    runs = {"tokens": 2e6, "passes": 1, "parameters": 2e6} | changes.pop("runs", {})
    profile = {
        "recall": {"baseline": 0.65, "candidate": 0.66, "verdict": "same"},
        "in_context": {"verdict": "unclear"},
        "longer": {"difference": {"mean": longer}},
    }
    candidate = {"obstacle": None, "verdict": verdict, "slope": 0.15, "profile": profile}
    middle = changes.pop("middle", (first + last) / 2)
    candidate["sizes"] = [size(first, 1), size(middle, 4), size(last, 16)]
    candidate |= {"trend": abs(last - first) > half, "free_models": {"candidate": {}}}
    result = copy.deepcopy({"direction": "lower", "spec": {"model": {}}})
    for key, value in changes.items():
        home = profile if key in profile else result if key in result else candidate
        home[key] = value
        if value is None:
            del home[key]
    outlook, reasons = outlook_of(candidate, result)
    assert reasons
    return outlook


def test_the_rule_of_the_outlook():
    lost = {"baseline": 0.65, "candidate": 3.2, "verdict": "worse"}
    assert judged() == "promising"
    assert judged(recall=lost) == judged(recall=lost, longer=None) == "unpromising"
    assert judged(recall=lost | {"baseline": 2.5}) == "unknown"  # It had none to lose.
    assert judged(in_context={"verdict": "worse"}) == "unknown"
    assert judged(longer=-0.01) == "unknown"
    assert judged("worse", 0.04, 0.03, 0.03) == "unpromising"
    assert judged("same", 0, 0, 0) == judged("unclear", 0, 0.01, 0, half=0.015) == "level"
    assert judged("unclear", 0, 0.01, 0, half=0.15 * math.log(1.25)) == "unknown"


@pytest.mark.parametrize(
    ("verdict", "gaps", "longer", "outlook"),
    [  # 1.1 times the compute is worth 0.0143.
        ("same", (0.06, 0.03, 0), 0.04, "promising"),  # It heads for -0.03.
        ("same", (0.06, 0.03, 0), 0.07, "unknown"),
        ("same", (0.06, 0.015, 0), 0.04, "unknown"),  # It slows down, and heads for -0.005.
        ("same", (0.014, 0.013, 0), 0.01, "unknown"),  # It does not speed up, so -0.013.
        ("same", (0.06, -0.03, 0), 0.04, "unknown"),
        ("unclear", (-0.02, -0.005, 0.01), 0, "unpromising"),
        ("worse", (0.1, 0.06, 0.02), 0.05, "unknown"),
        ("worse", (0.08, 0.04, 0.02), 0.05, "unpromising"),
        ("better", (-0.1, -0.06, -0.02), -0.1, "unknown"),
        ("better", (0.04, 0.01, -0.02), 0.03, "promising"),
    ],
)
def test_a_difference_that_changes_with_size_is_carried_one_size_on(verdict, gaps, longer, outlook):
    first, middle, last = gaps
    assert judged(verdict, first, last, longer, middle=middle) == outlook


@pytest.mark.parametrize(
    "changes",
    [
        {"obstacle": "it diverged"},
        {"recall": None},
        {"recall": {"baseline": 1.24, "candidate": 1.25, "verdict": "same"}},
        {"in_context": None},
        {"runs": {"tokens": 4e5}},
        {"runs": {"passes": 2.5}},
        {"runs": {"parameters": 9e5}},
        {"slope": 0},
        {"free_models": {"candidate": {"objective.teacher": "large"}}},
        {"spec": {"model": {"from": "base"}}},
        {"spec": {"model": {}, "task": {}}},
    ],
)
def test_thin_evidence_gives_no_outlook(changes):
    assert judged(**changes) == "unknown"


# What the intervals take from the validation data


@pytest.mark.parametrize("data", [{}, {"documents": "line", "stream": False}])
def test_blocks_divide_a_text_alike_under_any_tokenizer(data):
    Path("input.txt").write_text(sentences(600))
    data, sizes = {"train": "input.txt", "validation": 0.3, **data}, []
    for tokenizer in ("byte", {"type": "bpe", "vocab_size": 280}):
        model = train(tiny(data=data, tokenizer=tokenizer, train={"steps": 1}))
        whole, blocks = model.evaluate(), model.evaluate_blocks(4)
        for key in ("tokens", "bytes"):
            assert sum(block[key] for block in blocks) == whole[key]
        nats = sum(block["loss"] * block["tokens"] for block in blocks)
        assert nats == pytest.approx(whole["loss"] * whole["tokens"], rel=0.01)
        sizes.append([block["bytes"] for block in blocks])
    assert sizes[0] == pytest.approx(sizes[1], abs=12)
    assert model.evaluate_blocks(10**5) == []
    with pytest.raises(lmloom.LmloomError, match="whole number"):
        model.evaluate_blocks(2.5)


def test_blocks_of_examples_have_the_figures_of_the_task():
    rows = [{"text": f"{word} {n}", "label": word} for word in ("yes", "no") for n in range(100)]
    data = {"type": "table", "train": rows, "validation": 0.2}
    model = train({"data": data, "tokenizer": "byte", "train": {"steps": 2}})
    blocks = model.evaluate_blocks(4)
    assert [block["examples"] for block in blocks] == [10] * 4
    mean = sum(block["accuracy"] for block in blocks) / 4
    assert mean == pytest.approx(model.evaluate()["accuracy"])


# A baseline from the cache


@pytest.mark.slow
def test_the_time_of_a_plan_has_the_models_that_a_probe_must_train_again(world, monkeypatch):
    monkeypatch.setattr(Planner, "price", lambda self, size, arm: 1)
    options = {"sizes": [{"train.steps": 200}], "budget": "1h"}
    world.trial(out="first", **options)
    times = []
    monkeypatch.setattr(display, "plan", lambda plan: times.append(plan["seconds"]) or ())
    for out in ("second", "third"):
        world.trial({out: {"optimizer.eps": 1e-10}}, out=out, profile=[Seeds], **options)
        shutil.rmtree(out)
        for path in lmloom.cache_folder().glob("trials/*/*.json"):
            path.write_text(path.read_text().replace("probe:Seeds", "probe:Other"))
    assert times[1] - times[0] == pytest.approx(Seeds.seeds)
