"""Arms get the same, and their figures are true. Most runs here are formulas, and not training."""

import json
import re
import shutil
from pathlib import Path

import attrs
import pytest
import torch

import lmloom
from lmloom_analysis import compare, report, sweep, tables, trial
from lmloom_analysis.trials import display
from lmloom_analysis.trials.arms import MEASURING, Arm
from lmloom_analysis.trials.state import result_in
from support import tiny, train
from worlds import THREE_SIZES, spec

Byte, Softmax = lmloom.get("tokenizer", "byte"), lmloom.get("projection", "softmax")
MLE = type(lmloom.build(tiny()).spec.objective)
TRAIN, CHECK, SETUP = Arm.run, Arm.check, Arm.setup


def tops(result):
    top = result["candidates"][0]["sizes"][-1]
    return top["baseline"], top["candidate"]


def growing(steps, half):
    return sum(min(1 + step / 50, 3) for step in range(steps))


def late(start):
    return lambda steps, half: steps + 3 * max(steps - start, 0)


@pytest.mark.slow
@pytest.mark.parametrize("who", ["idea", "baseline"])
@pytest.mark.parametrize("work", [growing, late(3), late(150)], ids=["growing", "early", "late"])
def test_an_arm_whose_steps_grow_dearer_is_planned_again_before_it_is_measured(world, who, work):
    world.work[who] = work
    result = world.trial()
    ours, theirs = tops(result)
    assert theirs["flops"] == pytest.approx(ours["flops"], rel=0.02)
    assert ours["flops"] == pytest.approx(result["plan"]["sizes"][0]["flops"], rel=0.05)
    assert result["candidates"][0]["verdict"] == "same"
    assert sum(run[:2] == ("idea", MEASURING) for run in world.runs) == result["plan"]["seeds"]
    assert any(who in note and "planned again" in note for note in result["notes"])


@attrs.frozen
class Rescoring(MLE):
    """At every tenth step it does work that leaves no trace."""

    def prepare(self, model, batch, done):
        model.calls = getattr(model, "calls", 0) + 1
        if model.calls % 10 == 7:
            torch.ones(64, 64) @ torch.ones(64, 64)
        yield batch


@pytest.mark.slow
def test_every_step_is_counted_if_a_sample_would_miss_an_arms_work(world, monkeypatch):
    asked, run = set(), Arm.run

    def noting(arm, *arguments, **options):
        asked.add(arm.overrides.get("train.count_every_step"))
        return run(arm, *arguments, **options)

    monkeypatch.setattr(Arm, "run", noting)
    (candidate,) = world.trial({"idea": {"objective": Rescoring()}})["candidates"]
    assert (asked, candidate["time_ratio"]["mean"]) == ({True}, None)
    asked.clear()
    shutil.rmtree("trial")
    shutil.rmtree(lmloom.cache_folder() / "trials")
    (candidate,) = world.trial()["candidates"]
    assert (asked, round(candidate["time_ratio"]["mean"])) == ({None}, 1)


@pytest.mark.slow
def test_runs_that_turn_out_unequal_are_made_again_or_get_no_verdict(world):
    world.work["dearer"] = lambda steps, half: steps * (1.5 if half == MEASURING else 1)
    world.work["fixed"] = lambda steps, half: 5000 if half == MEASURING else steps
    ideas = {"dearer": {"optimizer.eps": 1e-9}, "fixed": {"optimizer.eps": 1e-10}}
    result = world.trial(ideas, "2.6e10 FLOPs")
    dearer, fixed = result["candidates"]
    ours, theirs = tops(result)
    assert (dearer["verdict"], theirs["flops"]) == ("same", pytest.approx(ours["flops"], rel=0.02))
    assert fixed["sizes"][-1]["difference"]["high"] < -0.3
    assert (fixed["verdict"], fixed["multiplier"]["low"]) == ("unclear", None)
    assert "times the baseline's FLOPs" in fixed["sentence"]


def test_a_trial_of_one_size_measures_its_slope_takes_turns_and_says_only_what_happened(world):
    world.pace["idea"] = 1.5
    result = world.trial()
    (idea,), (ours, _) = result["candidates"], tops(result)
    assert (len(idea["sizes"]), idea["slope"]) == (1, pytest.approx(0.5, rel=0.02))
    assert f"for {round(ours['steps'] * 2 / 3)} steps" in result["method"]
    assert not re.search("interpolat|multiplier|largest size", result["method"])
    measured = [(name, seed) for name, half, seed in world.runs if half == MEASURING]
    assert measured[:4] == [("baseline", 1), ("idea", 1), ("idea", 2), ("baseline", 2)]
    assert re.search(r"take 1\.50× as long \(1\.\d\d to 1\.\d\d\)", idea["sentence"])
    header, baseline, _ = display.table(result)
    cells = dict(zip(header, baseline, strict=True))
    assert (cells["steps"], cells["tokens"]) == (f"{ours['steps']:,}", f"{ours['tokens']:,}")
    assert float(cells["FLOPs"]) == pytest.approx(ours["flops"], rel=0.01)


@pytest.mark.slow
def test_runs_from_different_days_make_no_claim_about_time(world):
    world.trial()
    world.pace["later"] = 2
    (later,) = world.trial({"later": {"optimizer.eps": 1e-10}})["candidates"]
    assert (later["time_ratio"]["mean"], "as long" in later["sentence"]) == (None, False)


@pytest.mark.slow
def test_each_match_has_its_own_runs_steps_and_words(world):
    world.pace["deep"] = 1.5
    ideas, results = {"deep": {"encoder.layers": 2}}, {}
    for match, spent in (("flops", "flops"), ("tokens", "tokens"), ("time", "seconds")):
        world.runs.clear()
        result = results[match] = world.trial(ideas, THREE_SIZES, match=match)
        ours, theirs = tops(result)
        assert theirs[spent] == pytest.approx(ours[spent], rel=0.02)
        assert ("baseline", MEASURING, 1) in world.runs
        assert result["match"] == match
    flops, tokens, time = (results[each]["candidates"][0] for each in results)
    assert [each["verdict"] for each in (flops, tokens, time)] == ["worse", "same", "worse"]
    assert "more compute" in flops["sentence"]
    assert re.search("the same data.*with equal tokens.*× the FLOPs", tokens["sentence"])
    assert time["multiplier"]["mean"] == pytest.approx(1 / 1.5, rel=0.05)
    assert "more time" in time["sentence"]
    for match in ("tokens", "time"):
        assert not re.search("FLOPs|compute", results[match]["method"])


@pytest.mark.slow
def test_to_match_a_new_candidate_by_time_the_baseline_is_timed_again(world):
    world.trial(budget="2.6e10 FLOPs", match="time")
    world.pace |= {"baseline": 2, "later": 2}  # The machine has become busy.
    result = world.trial({"later": {"optimizer.eps": 1e-10}}, "2.6e10 FLOPs", match="time")
    ours, theirs = tops(result)
    assert theirs["steps"] == pytest.approx(ours["steps"], rel=0.02)
    assert result["candidates"][0]["verdict"] == "same"


@torch.library.custom_op("fair_trials::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, layout):
        return self.function(x)


def at_output(function):
    def build(self, site, width):
        return Applying(function) if site == "output" else None

    return {
        "regularizer": [type(f"Applying{id(function)}", (lmloom.Regularizer,), {"build": build})]
    }


@pytest.mark.slow
def test_a_part_that_cannot_be_counted_is_matched_by_tokens_or_declares_its_flops(world):
    def declaring(x):
        with lmloom.declared_flops(1000 * x.numel()):
            return x + mystery(x.detach())

    ideas = {"idea": at_output(lambda x: x + mystery(x.detach()))}
    with pytest.raises(lmloom.LmloomError, match=r"(?s)mystery.*declared_flops.*--match tokens"):
        world.trial(ideas)
    assert world.runs == []
    ours, theirs = tops(world.trial(ideas, "2e10 FLOPs", match="tokens"))
    assert (theirs["flops"], theirs["tokens"]) == (None, pytest.approx(ours["tokens"], rel=0.02))
    result = world.trial(base=spec(**ideas["idea"]), budget="1e6 tokens", match="tokens")
    assert "FLOPs" not in result["method"] + result["candidates"][0]["sentence"]
    (declared,) = world.trial({"idea": at_output(declaring)}, "4e10 FLOPs")["candidates"]
    assert re.search(r"declared \d+(\.\d)?% of its FLOPs", declared["sentence"])


@pytest.mark.slow
def test_a_model_that_one_arm_alone_learns_from_is_said_to_be_free(world):
    train(spec(), "teacher")
    ideas = {
        "taught": {"objective": {"type": "kl", "teacher": "teacher"}},
        "plain": {"optimizer.eps": 1e-9},
    }
    taught, plain = world.trial(ideas, "4e10 FLOPs")["candidates"]
    assert re.search(
        "teacher as objective.teacher, and that model's training was free", taught["sentence"]
    )
    assert "free" not in plain["sentence"]


# Whether a figure is true


@attrs.frozen
class Lowercasing(Byte):
    def tokenize(self, text):
        return super().tokenize(text.lower())


@attrs.frozen
class Skipping(Byte):
    """It loses nothing but a word of this corpus."""

    def tokenize(self, text):
        return super().tokenize(text.replace("hoots", "h"))


@attrs.frozen
class Generous(Softmax):
    """Its probabilities sum to more than one only where the logits are far apart."""

    is_softmax = False

    def log_probs(self, logits):
        spread = logits.amax(-1, keepdim=True) - logits.amin(-1, keepdim=True)
        return logits.log_softmax(-1) + 0.1 * (spread > 3)


@attrs.frozen
class Tempered(Softmax):
    def measure(self, logits, targets):
        sums = super().measure(logits, targets)
        return sums | {"nats": 0.99 * sums["nats"]}


@attrs.frozen
class Flattering(MLE):
    def figures(self, totals):
        figures = super().figures(totals)
        return figures | {"bits_per_byte": figures["bits_per_byte"] - 0.01}


@attrs.frozen
class ByPlace(MLE):
    def measure(self, model, batch):
        return {**super().measure(model, batch), "starts": batch.extras["start"].sum()}


def far_ahead(x):
    return x + torch.nn.functional.pad(x[:, 300:], (0, 0, 0, min(300, x.shape[1])))


@pytest.mark.parametrize(
    ("tables", "faults"),
    [
        ({"objective": ByPlace}, set()),
        pytest.param(
            {"projection": "entmax", "encoder": {"type": "gru", "width": 8}},
            set(),
            marks=pytest.mark.slow,
        ),
        ({"tokenizer": Lowercasing}, {"round-trip"}),
        ({"tokenizer": Skipping}, {"round-trip"}),
        ({"projection": Generous}, {"simplex"}),
        ({"projection": Tempered}, {"loss", "perplexity", "word_perplexity", "bits_per_byte"}),
        ({"objective": Flattering}, {"bits_per_byte"}),
        ({**at_output(far_ahead), "model": {"context": 320}}, {"causal"}),
        (at_output(lambda x: x + x.roll(-1, 0)[:, :1]), {"causal"}),
    ],
)
def test_what_would_make_a_figure_false_is_found_in_the_model(tables, faults):
    model = train(tiny(**tables, train={"steps": 1}))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert lmloom.testing.figure_faults(model).keys() == faults
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "idea", "message"),
    [
        ({}, {"tokenizer": Lowercasing}, "idea: its tokenizer claims to be lossless"),
        ({"tokenizer": Skipping}, {"tokenizer": "byte"}, "baseline: its tokenizer claims"),
        ({}, {"projection": Generous}, "idea: its projection gives no probabilities"),
        ({}, {"objective": Flattering}, "idea: .* a false bits_per_byte"),
    ],
)
def test_an_arm_whose_figure_is_false_is_refused_before_any_run(world, base, idea, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        world.trial({"idea": idea}, base=spec(**base))
    assert world.runs == []


@pytest.mark.slow
def test_a_fault_with_no_bearing_on_the_figure_refuses_nobody(world):
    result = world.trial({"idea": {"objective": Flattering}}, base=spec(tokenizer=Lowercasing))
    assert (result["metric"], result["candidates"][0]["verdict"]) == ("loss", "same")


@pytest.mark.slow
def test_a_leak_that_shows_once_the_model_is_trained_gets_no_verdict(world, monkeypatch):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("passes", torch.zeros(()))

        def forward(self, x, layout):
            self.passes += self.training
            return x + (self.passes > 50) * x.roll(-1, 1)

    class Later(lmloom.Regularizer):
        def build(self, site, width):
            return Gate() if site == "output" else None

    def run(arm, size, values, seed, half, folder, *, checked):
        if arm.variant:
            return TRAIN(arm, size, values, seed, half, folder, checked=checked)
        return world.run(arm, size, values, seed, half)

    monkeypatch.setattr(Arm, "run", run)
    (idea,) = world.trial({"idea": {"regularizer": [Later]}})["candidates"]
    assert idea["failed"]
    assert "once it is trained, it sees the future" in idea["sentence"]


# Callbacks


class Watching(lmloom.Callback):
    def on_gradients(self, progress):
        lmloom.report("grad_norm", progress.grad_norm)


class Signs(lmloom.Callback):
    def on_gradients(self, progress):
        for parameter in progress.model.parameters():
            parameter.grad.data.sign_()


class DeclaredSigns(Signs):
    changes_training = True


@pytest.mark.slow
def test_a_callback_as_a_candidate_gets_its_own_runs(world):
    ours, theirs = tops(world.trial({"idea": {"callback": [Signs]}}))
    assert ("idea", MEASURING, 1) in world.runs
    assert not {*ours["runs"]} & {*theirs["runs"]}


def test_only_a_callback_that_changes_training_makes_another_experiment():
    plain, watched, changed = (
        lmloom.check(tiny(callback=own))["experiment"] for own in ([], [Watching], [DeclaredSigns])
    )
    assert plain == watched != changed
    for seed, own in enumerate([[], [Watching], [Signs], [Watching, Signs]]):
        train(tiny(callback=own, seed=seed, train={"steps": 2}), f"runs/{seed}")
    assert sorted(arm["seeds"] for arm in compare("runs")["arms"]) == [[0, 1], [2, 3]]


def test_a_sweep_trains_again_without_a_callback_that_had_changed_its_runs():
    def state(*callbacks):
        own = tiny(callback=[*callbacks], train={"steps": 2})
        return sweep(own, "sweep", overwrite=True, progress=False)[0]["state"]

    states = [state(Signs), state(Signs, Watching), state(), state(Watching), state(DeclaredSigns)]
    assert states == ["trained", "kept", "trained", "kept", "trained"]


# Showing it


def test_an_old_trial_opens_and_says_that_it_cannot_be_extended(repository):
    shutil.copytree(repository / "tests/releases/corpora-0.2/trial", "old")
    stored = Path("old/trial.json").read_bytes()
    with pytest.raises(lmloom.LmloomError, match="must be run again"):
        trial(spec(), "old", candidates=["optimizer=sgd"], budget="1h")
    assert Path("old/trial.json").read_bytes() == stored
    sentence = json.loads(stored)["result"]["candidates"][0]["sentence"]
    assert result_in(Path("old"))["candidates"][0]["sentence"] == sentence
    assert "must be run again" in report("old", "old.html").read_text()
    assert "must be run again" in display.Verdicts(result_in(Path("old")))._repr_html_()
    assert "must be run again" in " ".join(compare("old")["notes"])


def test_a_table_that_is_too_wide_for_a_terminal_loses_nothing():
    table = [["arm", "verdict", *"abcdef"], ["x" * 70, "better", *(c * 20 for c in "123456")]]
    lines = tables.fitted(table, 80)
    assert max(map(len, lines)) <= 80
    assert "better" in lines[1]
    assert all(cell in "".join(lines) for cell in table[1][1:])
    assert "".join(lines[: lines.index("")]).count("x") == 70


# Running it again


@pytest.mark.slow
def test_a_trial_does_not_reuse_the_runs_of_a_class_whose_helper_was_edited(world, monkeypatch):
    monkeypatch.setattr(Arm, "check", CHECK)
    monkeypatch.setattr(Arm, "setup", SETUP)
    cell = "class Sharp(Softmax):\n    def log_probs(self, logits):\n"
    cell += "        return (gain() * logits).log_softmax(-1)"
    variables, made = {"__name__": "__main__", "Softmax": Softmax}, []
    exec(cell, variables)
    for gain in (2, 2, 3):
        exec(f"def gain(): return {gain}", variables)
        world.runs.clear()
        world.trial({"idea": {"projection": variables["Sharp"]}})
        made.append({name for name, *_ in world.runs})
    assert made == [{"baseline", "idea"}, set(), {"idea"}]


def test_another_optimizer_starts_from_its_own_rate():
    base = spec(optimizer={"type": "adamw", "lr": 0.002})
    for name, rate in (("muon", 0.02), ("adam", 0.002)):
        _, found = Arm("idea", base, {}, {"optimizer": name}).settled()
        assert found["spec"]["optimizer"]["lr"] == rate


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_baseline_whose_optimizer_is_a_subclass_has_the_rates_that_a_candidate_gets(name):
    standard = lmloom.get("optimizer", name)
    ours, theirs = (attrs.frozen(type(own, (standard,), {})) for own in ("Ours", "Theirs"))
    variants = [{}, {"optimizer": theirs}, {"optimizer": name}]
    found = [
        Arm("", spec(optimizer=ours), {}, own).check()["spec"]["optimizer"] for own in variants
    ]
    scales = {(table["embedding_scale"], table["output_scale"]) for table in found}
    assert len(scales) == 1
    assert scales != {(standard().embedding_scale, standard().output_scale)}


def test_a_candidate_that_could_train_on_the_validation_text_is_refused(world):
    with pytest.raises(lmloom.LmloomError, match="would let it train on the validation data"):
        world.trial({"leak": {"data.held_out_copies": "keep"}})


def test_an_unfinished_trial_is_compared_by_the_runs_that_it_has(repository):
    shutil.copytree(repository / "tests/releases/corpora-0.2/trial", "trial")
    Path("trial/trial.json").write_text(json.dumps({"format": 2}))
    first, *others = sorted(Path("trial").glob("*/*seed=*"))
    Path("trial/6.7e7").mkdir()
    first.rename(Path("trial/6.7e7", first.name))
    found = compare("trial")
    assert sorted(run for arm in found["arms"] for run in arm["runs"]) == sorted(map(str, others))
    assert "no verdicts yet" in found["left_out"][0]["reason"]


class Bounded(MLE):
    """Says that its exact figure is only an upper bound, which is true too."""

    upper_bound = True


@pytest.mark.parametrize(
    ("who", "handicap", "verdict"),
    [
        ("idea", 0.3, "unclear"),
        pytest.param("idea", -0.3, "better", marks=pytest.mark.slow),
        pytest.param("idea", 0, "unclear", marks=pytest.mark.slow),
        pytest.param("baseline", -0.3, "unclear", marks=pytest.mark.slow),
        pytest.param("baseline", 0.3, "worse", marks=pytest.mark.slow),
    ],
)
def test_an_arm_with_an_upper_bound_can_win_and_never_lose(world, who, handicap, verdict):
    world.handicap["idea"] = handicap
    base, idea = (MLE(), Bounded()) if who == "idea" else (Bounded(), MLE())
    result = world.trial({"idea": {"objective": idea}}, "4e10 FLOPs", base=spec(objective=base))
    (candidate,) = result["candidates"]
    assert (candidate["verdict"], candidate["outlook"]) == (verdict, "unknown")
    assert "is an upper bound" in candidate["sentence"]
    assert any(candidate["multiplier"].values()) == (verdict != "unclear")
    assert candidate["sizes"][-1]["difference"]["mean"] == pytest.approx(handicap, abs=0.01)
