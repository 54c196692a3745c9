import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lmloom
from lmloom_analysis import compare, noise, sweep
from support import MASKED, sentences, tiny, train
from tasks import reviews


def with_loss(folder, loss, **tables):
    """A real run, whose record then says that it reached `loss`."""
    train(tiny(sentences(30), train={"steps": 1}, **tables), folder)
    claim(folder, loss)


def claim(folder, loss):
    *rows, last = lmloom.read_run(folder)["history"]
    last["validation"]["loss"] = loss
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in [*rows, last]))


def arms_with(**losses):
    for name, values in losses.items():
        for seed, loss in enumerate(values):
            with_loss(f"runs/{name}{seed}", loss, seed=seed, encoder=name)


def notes(data):
    return " ".join(data["notes"])


def test_the_interval_is_students():
    found = noise.estimate([1.0, 2.0, 3.0])
    assert (found.mean, found.high) == pytest.approx((2, 2 + 4.302653 / 3**0.5))


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.integers(2, 4))
def test_p_values_are_those_of_games_and_howell(seed, arms):
    pytest.importorskip("scipy", "1.16", "an older tukey_hsd takes the variances to be equal")
    draw = np.random.default_rng(seed)
    samples = [draw.normal(i, 1 + i, draw.integers(2, 6)).tolist() for i in range(arms)]
    found = noise.p_value(noise.estimate(samples[0]), noise.estimate(samples[1]), arms)
    assert found == pytest.approx(stats.tukey_hsd(*samples, equal_var=False).pvalue[0, 1], abs=1e-6)


def test_it_tells_a_real_difference_from_noise_and_from_too_little_evidence():
    arms_with(lstm=[2.0, 2.1, 2.2], gru=[2.05, 2.15, 2.25], rnn=[3.0, 3.1, 3.2], transformer=[4.0])
    data = compare("runs")
    assert [(arm["settings"], arm["verdict"]) for arm in data["arms"]] == [
        ({"encoder.type": kind, "encoder.width": width, "encoder.layers": layers}, verdict)
        for kind, width, layers, verdict in [
            ("lstm", 256, 1, "best"),
            ("gru", 256, 1, "within the noise"),
            ("rnn", 256, 1, "worse"),
            ("transformer", 64, 2, "too few seeds"),
        ]
    ]
    assert data["arms"][2]["difference"] == pytest.approx(1)
    assert "budgets were unequal" in notes(data)


@pytest.mark.slow
def test_two_sweeps_that_differ_only_in_their_seeds_are_within_the_noise(cli):
    for seed in (0, 10):
        cli("sweep", "model.toml", f"--set=seed={seed}", "--seeds=3", f"--out=from{seed}")
    data = compare(["from0", "from10"])
    assert sorted(arm["seeds"] for arm in data["arms"]) == [[0, 1, 2], [10, 11, 12]]
    assert (data["arms"][1]["verdict"], data["arms"][1]["settings"]) == ("within the noise", {})
    assert "within the noise" in cli("compare", "from0", "from10")


def test_each_arm_gets_its_own_best_setting():
    losses = {("lstm", 0.1): 3, ("lstm", 0.2): 2, ("gru", 0.1): 1, ("gru", 0.2): 4, ("gru", 1): 5}
    for (encoder, rate), loss in losses.items():
        with_loss(f"runs/{encoder}{rate}", loss, encoder=encoder, optimizer={"lr": rate})
    data = compare("runs", best_over="optimizer.lr")
    assert [[*arm["settings"].values()] for arm in data["arms"]] == [["gru", 0.1], ["lstm", 0.2]]
    assert "2 to 3 settings tried" in notes(data)
    with pytest.raises(lmloom.LmloomError, match=r'Did you mean "optimizer\.lr"'):
        compare("runs", best_over="optimiser.lr")


def test_a_setting_that_brings_others_with_it_can_be_chosen():
    grid = {"encoder.width": [32, 192]}
    sweep(tiny(encoder="transformer"), "grid", vary=grid, progress=False)
    assert "encoder.heads" in compare("grid")["arms"][0]["settings"]
    assert len(compare("grid", best_over="encoder.width")["arms"]) == 1


@pytest.mark.parametrize(
    ("other", "metrics", "note"),
    [
        ({"train": {"steps": 12}}, ["loss"], "384 to 768 tokens"),
        ({"tokenizer": "char"}, ["bits_per_byte"], "the figure is bits per byte"),
        ({"tokenizer": "word"}, ["loss", "loss"], "their tokenizers differ"),
        ({"text": sentences(200, seed=1)}, ["loss", "loss"], "different held-out text"),
        (MASKED, ["loss", "loss"], "different kinds of model"),
        ({"projection": "sparsemax", "data": {"validation": 0.1}}, ["sparsemax_score"], "finite"),
    ],
)
def test_only_figures_that_mean_the_same_are_ranked(other, metrics, note):
    text = {"text": "?" + sentences(200) + "?"}  # A sparse model rules that out.
    train(tiny(**text), "a")
    train(tiny(**text | other), "b")
    data = compare(["a", "b"])
    assert [*{arm["group"]: arm["metric"] for arm in data["arms"]}.values()] == metrics
    assert note in notes(data)
    assert {arm["verdict"] == "not ranked" for arm in data["arms"]} == {len(metrics) > 1}


def test_asking_for_perplexity_does_not_rank_it_across_tokenizers():
    for name in ("byte", "char"):
        train(tiny(tokenizer=name), name)
    assert [arm["group"] for arm in compare(["byte", "char"], metric="perplexity")["arms"]] == [
        1,
        2,
    ]
    with pytest.raises(lmloom.LmloomError, match="Choose from: bits_per_byte"):
        compare("byte", metric="bpb")


def test_a_task_is_ranked_by_its_own_figure_highest_first():
    spec = tiny(data={"type": "table", "train": {"text": reviews(80)}}, model={"context": 32})
    sweep(spec, "grid", vary={"train.steps": [1, 60]}, progress=False)
    best, other = compare("grid")["arms"]
    assert (best["metric"], best["name"]) == ("accuracy", "steps 60")
    assert best["validation"]["mean"] > other["validation"]["mean"]


def test_test_data_is_read_only_on_request_and_changes_no_ranking(cli):
    cli("sweep", "model.toml", "--vary=optimizer.lr=0.001,0.02", "--out=grid")
    plain, tested = compare("grid")["arms"], compare("grid", test=True)["arms"]
    for before, after in zip(plain, tested, strict=True):
        expected = lmloom.load(after["runs"][0]).evaluate(split="test")["loss"]
        assert after.pop("test")["mean"] == pytest.approx(expected)
        assert after == before


def test_bad_runs_are_shown_as_such(cli):
    train(tiny(), "runs/good")
    train(tiny(data={"validation": 0}), "runs/blind")
    for name in ("twin", "best.safetensors", "manifest.json", "metrics.jsonl", "spec.toml"):
        shutil.copytree("runs/good", f"runs/{name}".replace(".", "-"))
        Path(f"runs/{name}".replace(".", "-"), name).write_text("[1]\n")
    data = compare("runs")
    assert [arm["runs"] for arm in data["arms"]] == [["runs/good"]]
    states = sorted(each["state"] for each in data["left_out"])
    assert states == [*["damaged"] * 4, "repeated", "unmeasured"]
    assert "no folder" in cli("compare", "runs", "typo", status=2)


def test_names_stay_text_in_every_format(cli):
    name = "=1+[red]*a*|<b>$x^$\x1b[2J"
    for folder in (name, "other"):
        cli("sweep", "model.toml", f"--out={folder}")
    table = cli("compare", name, "other", "--plot=plot.svg")
    assert "=1+[red]*a*|<b>$x^$\\x1b[2J" in table
    assert "*a*|&lt;b&gt;$x^$" in Path("plot.svg").read_text()
    markdown = cli("compare", name, "other", "--format=markdown")
    assert r"=1+\[red\]\*a\*\|&lt;b&gt;\$x^\$" in markdown
    row, _ = csv.DictReader(io.StringIO(cli("compare", name, "other", "--format=csv")))
    assert row["name"].startswith("'=1+")
    assert float(row["validation_mean"]) == compare(name)["arms"][0]["validation"]["mean"]


def test_a_type_can_be_chosen_and_can_name_an_arm():
    spec, kinds = tiny(regularizer=["dropout"], train={"steps": 1}), ["dropout", "entropy"]
    vary = {"regularizer[0].type": kinds, "projection": ["softmax", "entmax"]}
    sweep(spec, "grid", vary=vary, progress=False)
    names = [arm["name"] for arm in compare("grid", best_over="projection.type")["arms"]]
    assert sorted(name.partition(",")[0] for name in names) == kinds


def test_a_bare_class_under_one_name_is_not_taken_to_be_the_same():
    class Mine(lmloom.get("projection", "softmax")):
        pass

    for folder, loss in (("before", 3), ("after", 1)):
        runs = sweep(tiny(projection=Mine(), train={"steps": 1}), folder, seeds=2, progress=False)
        for run in runs:
            claim(run["folder"], loss + run["seed"] / 100)
    assert [arm["verdict"] for arm in compare(["before", "after"])["arms"]] == ["best", "worse"]


def test_a_paired_difference_takes_out_what_a_seed_does_to_both_arms(cli):
    arms_with(lstm=[2.0, 3.0, 4.0], gru=[2.1, 3.12, 4.11, 5.0], rnn=[6.0])
    best, gru, rnn = compare("runs")["arms"]
    test = stats.ttest_rel([2.1, 3.12, 4.11], [2.0, 3.0, 4.0])
    interval = gru["paired_difference"]["low"], gru["paired_difference"]["high"]
    assert interval == pytest.approx(test.confidence_interval(1 - 0.05 / 3))
    assert best["paired_difference"] is rnn["paired_difference"] is None
    assert "0.1100 ± 0.0442" in cli("compare", "runs", "--format=markdown")


def test_flops_are_shown_for_the_runs_that_counted_them(cli):
    flops = train(tiny(), "new").summary["flops"]
    assert compare("new")["arms"][0]["flops"] == flops
    assert "FLOPs" in cli("compare", "new")
    rows = [{k: v for k, v in r.items() if k != "flops"} for r in lmloom.read_run("new")["history"]]
    Path("new/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert compare("new")["arms"][0]["flops"] is None
    assert "FLOPs" not in cli("compare", "new")


@pytest.mark.parametrize(
    ("losses", "best_over", "edge"),
    [
        ([1, 2, 3], (), "is 0.1, the lowest"),
        ([3, 2, 1], "optimizer.lr", "is 0.3, the highest"),
        ([2, 1], "optimizer.lr", "is 0.2, the highest"),
        ([2, 1], (), None),
        ([2, 1, 3], "optimizer.lr", None),
    ],
)
def test_a_best_value_at_the_edge_of_the_grid_is_pointed_out(losses, best_over, edge):
    for tenths, loss in enumerate(losses, 1):
        with_loss(f"runs/{tenths}", loss, optimizer={"lr": tenths / 10})
    found = notes(compare("runs", best_over=best_over))
    assert edge in found if edge else "that was tried" not in found


def test_a_rate_that_diverged_closes_the_grid():
    spec, rates = tiny(), [1e-6, 0.01, 1e38]
    runs = sweep(spec, "grid", vary={"optimizer.lr": rates}, progress=False)
    assert [bool(run["error"]) for run in runs] == [False, False, True]
    data = compare("grid", best_over="optimizer.lr")
    assert data["arms"][0]["settings"] == {"optimizer.lr": 0.01}
    assert "that was tried" not in notes(data)


@pytest.mark.parametrize(
    ("declared", "first"), [({"regret": "lower"}, 1.0), ({"regret": "higher"}, 2.0), ({}, 2.0)]
)
def test_a_figure_is_ranked_as_its_part_declares(declared, first):
    class Regretful(lmloom.get("projection", "softmax")):
        def figures(self, totals):
            return super().figures(totals) | {"regret": self.temperature}

        def figure_directions(self):
            return declared

    for temperature in (1.0, 2.0):
        train(tiny(projection=Regretful(temperature=temperature)), f"runs/{temperature}")
    data = compare("runs", metric="regret")
    assert data["arms"][0]["validation"]["mean"] == first
    assert ("By its name" in notes(data)) == (not declared)
    declared["regret"] = "less"
    with pytest.raises(lmloom.LmloomError, match='must be "lower" or "higher"'):
        train(tiny(projection=Regretful()), "refused")


def test_an_option_that_changes_no_result_names_no_arm():
    train(tiny(sentences(30), train={"steps": 1}), "one")
    train(tiny(sentences(30), train={"steps": 1, "count_every_step": True, "clip": 2.0}), "two")
    assert {arm["name"] for arm in compare(["one", "two"])["arms"]} == {"clip 1.0", "clip 2.0"}
