"""Budgets. A made-up clock stands in for time."""

import json
import time
import tomllib
from pathlib import Path

import attrs
import pytest

import lmloom
from lmloom_analysis import sweep
from lmloom_huggingface.exporting import architecture
from support import DROPOUT, LINES, assert_same_weights, interrupt, sentences, slow, tiny, train


def budgeted(budget, **tables):
    spec = tiny(sentences(2000), **tables)
    spec["train"] = {k: v for k, v in spec["train"].items() if k != "steps"} | {"budget": budget}
    return spec


@pytest.fixture
def clock(monkeypatch):
    """Only steps take time: `clock.step` seconds each."""

    @attrs.define
    class Clock:
        step: float = 0.1
        now: float = 0.0

    def slow_step(*arguments, real=lmloom.Optimizer.step, **options):
        clock.now += clock.step
        real(*arguments, **options)

    clock = Clock()
    lmloom.check(budgeted("1s"), overrides={"train.steps": 1})  # It measures the machine.
    monkeypatch.setattr(lmloom.Optimizer, "step", slow_step)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("90s", {"seconds": 90}),
        ("10min", {"seconds": 600}),
        (" 1.5 Hours ", {"seconds": 5400}),
        ("200M tokens", {"tokens": 2e8}),
        ("1,500,000 tokens", {"tokens": 1.5e6}),
        ("2B tokens", {"tokens": 2e9}),
        ("1e15 FLOPs", {"flops": 1e15}),
        ("2 PFLOPs", {"flops": 2e15}),
    ],
)
def test_a_budget_is_read_as_people_write_it(text, amount):
    assert lmloom.Budget.parse(text) == lmloom.Budget(**amount)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10m", "ambiguous"),
        ("10M", "ambiguous"),
        *((text, "is no budget") for text in ("10", "", "soon", "-5s", "1,5h", "5 steps")),
        *((text, "above 0 and at most") for text in ("0s", "1e999 FLOPs")),
    ],
)
def test_any_other_is_refused(text, message):
    with pytest.raises(lmloom.SpecError, match=message):
        lmloom.check(budgeted(text))


def test_the_summary_tells_trainable_from_frozen(cli):
    (summary,) = cli("train", "model.toml", "--out", "run", "--set", "model.freeze=0", "--json")
    frozen = lmloom.load("run").embedding.weight.numel()
    assert summary["trainable"] == summary["parameters"] - frozen
    assert min(summary["tokens"], summary["flops"], summary["seconds"]) > 0


@pytest.mark.parametrize("tables", [{}, {"encoder": {"type": "lstm", "width": 16}}], ids=str)
def test_tokens_and_flops_are_spent_to_the_nearest_step(tables):
    by_tokens = train(budgeted("1280 tokens", **tables))
    assert (by_tokens.summary["steps"], by_tokens.summary["tokens"]) == (20, 1280)
    flops = f"{by_tokens.summary['flops']:.3g} FLOPs"
    assert lmloom.check(budgeted(flops, **tables))["plan"]["steps"] == 20


def test_documents_of_uneven_lengths_keep_to_the_budget_too():
    tokens = train(budgeted("2000 tokens", data=LINES)).summary["tokens"]
    assert tokens == pytest.approx(2000, rel=0.05)


@attrs.frozen
class Thinning(lmloom.get("objective", "mle")):
    """Trains on one row in four, from some point of the run."""

    start: float = 0.5

    def prepare(self, model, batch, done):
        yield batch.rows(slice(4 if done < self.start else 1))


@pytest.mark.parametrize(("start", "steps"), [(0.5, 32), slow(0.75, 25)])
def test_a_budget_allows_for_a_selection_that_changes_over_the_run(start, steps):
    """A whole step has 64 tokens, so the mean one has 40, or 52."""
    spec = budgeted("1280 tokens", objective=Thinning(start))
    summary = train(spec, overrides={"train.count_every_step": True}).summary
    assert summary["steps"] == steps
    by_flops = budgeted(f"{summary['flops']:.4g} FLOPs", objective=Thinning(start))
    assert lmloom.check(by_flops)["plan"]["steps"] == steps


@attrs.frozen
class Tiring(lmloom.get("objective", "mle")):
    """Trains on one row in four once it has made 15 updates, which no rehearsal reaches."""

    def prepare(self, model, batch, done):
        model.prepared = getattr(model, "prepared", 0) + 1
        yield batch.rows(slice(4 if model.prepared <= 15 else 1))


def test_a_run_says_if_it_has_not_spent_what_was_planned(capsys):
    lmloom.train(budgeted("1920 tokens", objective=Tiring()))
    assert f"spent {(15 * 64 + 15 * 16) / 1920:.0%} of the tokens" in capsys.readouterr().err
    lmloom.train(budgeted("640 tokens"))
    assert "The run spent" not in capsys.readouterr().err


def test_a_time_is_filled_and_its_spec_repeats_it_on_a_slower_machine(clock):
    Path("text.txt").write_text(sentences(2000))
    first = train(budgeted("6s", regularizer=DROPOUT, data={"train": "text.txt"}), "run")
    assert 5.8 <= first.history[-1]["seconds"] <= 6
    assert tomllib.loads(Path("run/spec.toml").read_text())["train"]["steps"] in (54, 55)
    clock.step = 0.2
    with pytest.warns(UserWarning, match="about 11 s, and its budget is 6 s") as heard:
        again = train("run/spec.toml", "again")
    assert sum("budget" in str(each.message) for each in heard) == 1
    assert_same_weights(first, again)


def test_a_run_resumes_with_the_steps_that_it_was_planned_for(clock):
    spec = budgeted("4s", regularizer=DROPOUT)
    whole = train(spec)
    interrupt(spec, "run", at=11)
    clock.step = 0.01
    resumed = train(spec, "run", resume=True)
    assert_same_weights(whole, resumed)
    assert resumed.summary["flops"] == whole.summary["flops"]


def test_steps_and_epochs_win_over_a_budget():
    assert train(budgeted("1e12 FLOPs"), overrides={"train.steps": 3}).summary["steps"] == 3
    assert "plan" not in lmloom.check(budgeted("1e12 FLOPs"), overrides={"train.epochs": 1})


@pytest.mark.filterwarnings("ignore:BPE ran out")
def test_a_small_corpus_is_not_read_over_and_over(cli):
    Path("other.txt").write_text(sentences(500))
    printed = cli("check", "--data", "other.txt", "--budget", "1e15 FLOPs")
    assert "It stops early" in printed
    (found,) = cli("check", "--data", "other.txt", "--budget", "1e15 FLOPs", "--json")
    assert found["plan"]["limited_by_data"]
    assert found["spec"]["regularizer"][0]["rate"] > 0


def test_a_large_validation_set_is_measured_less_often():
    def validations(lines):
        spec = budgeted("1280 tokens", data={"validation": {"text": sentences(lines, seed=1)}})
        return sum("validation" in row for row in train(spec).history)

    assert (validations(1), validations(100)) == (5, 1)


@pytest.mark.slow
def test_a_sweep_plans_once_and_remembers_it(clock):
    spec, vary = budgeted("2s"), {"optimizer": ["muon", "adamw"]}
    sweep(spec, "study", vary=vary, seeds=2, progress=False)
    runs = json.loads(Path("study/sweep.json").read_text())["runs"]
    specs = [tomllib.loads(Path("study", run["folder"], "spec.toml").read_text()) for run in runs]
    shared = [{k: v for k, v in each.items() if k not in ("optimizer", "seed")} for each in specs]
    assert shared == shared[:1] * 4
    clock.step = 0.05
    again = sweep(spec, "study", vary=vary, seeds=2, progress=False)
    assert {run["state"] for run in again} == {"kept"}


@pytest.mark.parametrize(
    "preset", ["default", "llama", *map(slow, ("transformer", "lstm", "masked", "sparse"))]
)
def test_every_preset_learns_on_a_budget_and_llama_still_exports(preset):
    spec = {"preset": preset, "data": {"train": {"text": sentences(3000)}}}
    model = train(spec, overrides={"tokenizer": "word", "train.budget": "2000 tokens"})
    losses = [row["loss"] for row in model.history if "loss" in row]
    assert min(losses[1:]) < losses[0]
    assert preset != "llama" or architecture(model) == "LlamaForCausalLM"


@pytest.mark.parametrize(
    "given",
    [
        {"encoder.width": 20, "model.context": 10, "train.batch_size": 3},
        {"encoder.heads": 5, "encoder.layers": 3},
        {"encoder.type": "gru"},
        {"optimizer.type": "adamw"},
        {"objective.type": "mlm"},
    ],
    ids=str,
)
def test_a_plan_fits_round_what_is_given(given):
    spec = {"data": {"train": {"text": sentences(3000)}}, "tokenizer": "byte"}
    found = lmloom.check(spec, overrides=given | {"train.budget": "2e9 FLOPs"})
    assert {key: found["spec"][key.split(".")[0]][key.split(".")[1]] for key in given} == given
    assert found["plan"]["flops"] == pytest.approx(2e9, rel=0.05)
    suits_the_table = "objective.type" not in given
    assert ("n-gram" in str(found["spec"])) == suits_the_table


@pytest.mark.parametrize(
    ("flops", "given", "layers"),
    [(2e12, {}, 1), (2e12, {"encoder": {"heads": 2}}, 2), (4e12, {}, 2), (1e18, {}, 12)],
)
def test_only_a_short_run_that_leaves_the_encoder_open_has_one_layer(flops, given, layers):
    corpus = lmloom.Statistics(bytes=10**10, characters=10**10, documents=100)
    plan = lmloom.get("preset", "default")().plan(
        corpus, given | {"data": {}}, lmloom.Budget(flops=flops)
    )
    assert plan["encoder"]["layers"] == layers


def test_a_variant_keeps_the_planned_sizes_and_gets_the_rates_of_its_own_optimizer():
    spec = {"data": {"train": {"text": sentences(3000)}}, "tokenizer": "byte"}
    spec["model"] = {"embedding": "learned"}

    def planned(overrides=(), variant=None):
        overrides = {"train.budget": "1e11 FLOPs", "train.steps": 1, **dict(overrides)}
        return lmloom.check(spec, overrides=overrides, variant=variant)["spec"]

    muon, adamw = planned(), planned({"optimizer": "adamw"})
    assert adamw["optimizer"]["embedding_scale"] > 1
    assert planned(variant={"optimizer": "adamw"}) == muon | {"optimizer": adamw["optimizer"]}
    assert planned({"optimizer": "adamw"}, {"optimizer": "muon"})["optimizer"] == muon["optimizer"]
    gru = planned(variant={"encoder": "gru"})["encoder"]
    assert (gru["width"], gru["layers"]) == (muon["encoder"]["width"], muon["encoder"]["layers"])


def test_a_loader_whose_batches_grow_keeps_to_the_budget():
    class Growing(lmloom.Loader):
        def build(self, dataset, rows, steps, seed):
            order = dataset.lengths.argsort()
            return lambda step: dataset.batch([order[step * len(order) // steps]] * rows)

    spec = budgeted("4e8 FLOPs", loader=Growing(), data=LINES, model={"context": 64})
    spec["data"]["train"] = {"text": "".join("a" * (n % 60 + 1) + "\n" for n in range(600))}
    assert train(spec).summary["flops"] == pytest.approx(4e8, rel=0.15)
