"""examples/ideas, as a package that pip builds and installs."""

import os
import shutil
from pathlib import Path

import pytest

import lmloom
from support import PressControlC, assert_same_checkpoints, python, rediscover, train, unigram_loss
from tasks import task

IDEAS = [
    *("hash-layers", "gated-conv", "mixture", "multi-token", "schedule-free", "z-loss"),
    *("dynamic-tanh", "t5-buckets", "u-net", "output-gate", "mup"),
]


@pytest.fixture(scope="module")
def site(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    python("-m", "pip", "install", *offline, "--target", folder, repository / "examples/ideas")
    return folder


@pytest.fixture
def specs(site, repository, cli, monkeypatch):
    """The example specs, beside the text that `cli` writes, with the package installed."""
    monkeypatch.syspath_prepend(site)
    for spec in (repository / "examples/ideas/specs").glob("*.toml"):
        shutil.copy(spec, ".")
    rediscover()


@pytest.mark.slow
def test_its_own_tests_pass(site, repository):
    shutil.copytree(repository / "examples/ideas/tests", "tests")
    report = python("-m", "pytest", "-v", "tests", env=os.environ | {"PYTHONPATH": str(site)})
    assert all(f" {idea}-documented] PASSED" in report for idea in IDEAS)
    assert all("-device] SKIPPED" in line for line in report.splitlines() if "] SKIPPED" in line)


@pytest.mark.slow
@pytest.mark.parametrize("idea", IDEAS)
def test_a_spec_learns_resumes_and_generates(idea, specs, cli):
    spec, short = f"{idea}.toml", {"train.steps": 40, "train.batch_size": 4}
    whole = train(spec, "whole", overrides=short)
    assert whole.evaluate()["loss"] < unigram_loss(Path("input.txt").read_bytes()) / 2
    assert f'type = "{idea}"' in Path("whole/spec.toml").read_text()

    with pytest.raises(lmloom.Interrupted):
        train(spec, "broken", overrides=short | {"callback": [PressControlC(at=13)]})
    cli("train", "--out", "broken", "--resume")
    assert_same_checkpoints("whole", "broken")

    greedy = ["--temperature", 0, "--max-tokens", 3, "--json"]
    assert cli("generate", "broken", "--prompt", "the dog ba", *greedy)[0]["text"] == "rks"


def test_gated_conv_works_with_sparsemax_and_beam_search(specs, cli):
    changes = ["--set", "projection=sparsemax", "--set", "train.steps=40"]
    cli("train", "gated-conv.toml", "--out", "run", *changes)
    beam = ["--decoder", "beam", "--max-tokens", 6, "--json"]
    assert cli("generate", "run", "--prompt", "the owl ", *beam)[0]["text"] == "hoots\n"


@pytest.mark.slow
def test_a_curriculum_goes_from_short_to_long_and_resumes_exactly(specs, cli):
    Path("input.txt").write_text("".join(f"{'ab' * (n % 50 + 1)}{n}\n" for n in range(300)))
    short = {"train.steps": 30, "train.batch_size": 8, "train.eval_every": 10}
    history = train("curriculum.toml", "whole", overrides=short).history
    first, second, third = (row["tokens"] for row in history if "validation" in row)
    assert 2 * first < third - second
    with pytest.raises(lmloom.Interrupted):
        train("curriculum.toml", "broken", overrides=short | {"callback": [PressControlC(at=13)]})
    cli("train", "--out", "broken", "--resume")
    assert_same_checkpoints("whole", "broken")


def test_a_regression_head_trains_predicts_compares_and_trains_on(specs, cli):
    spec = task("table", head="regression", train={"steps": 80})
    for name in ("train.txt", "valid.txt"):
        Path(name).write_text(Path(name).read_text().replace("good", "2.5").replace("bad", "-1"))
    assert train(spec, "run").summary["validation"]["pearson"] > 0.99
    scores = [
        each["score"] for each in cli("predict", "run", "a fine film", "a dull film", "--json")
    ]
    assert scores == pytest.approx([2.5, -1], abs=0.3)
    (figures,) = cli("eval", "run", "valid.txt", "--json")
    assert set(figures) == {"examples", "pearson", "loss"}
    assert cli("compare", "run", "--json")[0]["arms"][0]["metric"] == "pearson"
    cli("report", "run", "--out", "page.html")
    again = {"data": spec["data"], "head": "regression", "model": {"from": "run"}}
    assert lmloom.build(again).predict("a fine film")["score"] == pytest.approx(scores[0], abs=1e-5)
    assert "regression head" in cli("export", "run", "--to", "out", status=2)
    Path("valid.txt").write_text("text,label\na,1\nb,high\n")
    assert "valid.txt, line 3" in cli("eval", "run", "valid.txt", status=2)


@pytest.mark.slow
def test_masked_diffusion_writes_and_ranks_beside_a_causal_model_as_a_bound(specs, cli):
    train("diffusion.toml", "runs/diffusion", overrides={"train.steps": 300})
    options = ["--temperature", 0, "--max-tokens", 3, "--json"]
    assert cli("generate", "runs/diffusion", "--prompt", "the dog ba", *options)[0]["text"] == "rks"
    assert cli("eval", "runs/diffusion", "--json")[0]["upper_bound"] is True
    train("base.toml", "runs/causal")
    (found,) = cli("compare", "runs", "--json")
    assert [arm["verdict"] for arm in found["arms"]] == ["best", "only a bound"]
