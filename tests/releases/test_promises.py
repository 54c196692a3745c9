import html
import json
import shutil
import tomllib
from pathlib import Path

import pytest

import lmloom
import lmloom_analysis
from releases import adapted, corpora, kinds, studies
from releases.stored import SPECS, answer
from support import rewrite_spec

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
KINDS = sorted(Path(__file__).parent.glob("kinds-*"))
CORPORA = sorted(Path(__file__).parent.glob("corpora-*"))
STUDIES = sorted(Path(__file__).parent.glob("studies-*"))


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_run_opens_scores_the_same_and_resumes(folder, name):
    answers, run = expected(folder, name), shutil.copytree(folder / name, "run")
    if name == "masked":  # These had a term for the EOS, which no pseudo-log-likelihood should.
        answers = {key: log_probs[:-1] for key, log_probs in answers.items()}
    assert answer(lmloom.load(run, device="cpu")) == pytest.approx(answers["stopped"], abs=1e-5)
    model = lmloom.train({"data": SPECS[name]["data"]}, run, resume=True, progress=False)
    assert answer(model) == pytest.approx(answers["finished"], abs=2e-3)


@pytest.mark.parametrize("name", kinds.specs(""))
@pytest.mark.parametrize("folder", KINDS, ids=lambda folder: folder.name)
def test_a_stored_run_of_each_kind_opens_answers_the_same_and_resumes(folder, name):
    answers, run = expected(folder, name), shutil.copytree(folder / name, "run")
    model = lmloom.load(run, device="cpu", parts=[kinds.Sharp])
    assert kinds.answer(model) == pytest.approx(answers["answer"], abs=1e-5)
    model = kinds.resumed(kinds.specs(folder)[name], run)
    assert kinds.answer(model) == pytest.approx(answers["resumed"], abs=2e-3)
    assert model.history[-1]["validation"]["loss"] == pytest.approx(answers["loss"], abs=2e-3)


def test_a_stored_tokenizer_is_the_same_as_a_new_one_with_more_options():
    lmloom.train(SPECS["transformer"], "run", progress=False)
    old, new = (lmloom.read_run(each) for each in (FORMATS[0] / "transformer", "run"))
    assert "split" in new["spec"]["tokenizer"]
    assert "split" not in (FORMATS[0] / "transformer/spec.toml").read_text()
    assert old["tokenizer"] == new["tokenizer"]


def test_a_stored_run_with_a_base_opens_scores_the_same_and_resumes():
    folder = Path(__file__).with_name("adapted-2")
    answers, run = expected(folder, "lora"), shutil.copytree(folder / "lora", "run")
    assert adapted.answer(lmloom.load(run, device="cpu")) == pytest.approx(
        answers["stopped"], abs=1e-5
    )
    model = lmloom.train({"data": adapted.DATA}, run, resume=True, progress=False)
    assert adapted.answer(model) == pytest.approx(answers["finished"], abs=2e-3)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_sweep_is_compared(folder):
    (arm,) = lmloom_analysis.compare(folder / "sweep")["arms"]
    assert arm["validation"]["high"] == pytest.approx(expected(folder, "sweep")["high"])


def test_a_run_without_fingerprints_refuses_a_namesake_of_its_teacher():
    run, spec = shutil.copytree(KINDS[0] / "student", "run"), kinds.specs(KINDS[0])["student"]
    shutil.copytree(KINDS[0] / "halfway", "elsewhere/base")
    table = tomllib.loads(Path(run, "spec.toml").read_text())
    table["objective"]["teacher"] = str(Path("elsewhere/base").absolute())
    rewrite_spec(run, table)
    with pytest.raises(lmloom.LmloomError, match="base has changed since this run began"):
        kinds.resumed(spec, run)


@pytest.fixture(params=CORPORA, ids=lambda folder: folder.name)
def stored(request):
    """What was expected of a stored folder, a copy of which is the working directory."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def figures(validation):
    return {name: value for name, value in validation.items() if isinstance(value, int | float)}


def assert_same_figures(found, wanted, tolerance):
    wanted = figures(wanted)
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=tolerance)


def assert_rows_are_kept(history, rows):
    """A later version may add to a row."""
    assert len(history) >= len(rows)
    for found, row in zip(history, rows, strict=False):
        assert {key: found.get(key) for key in row} == row


@pytest.mark.parametrize("name", corpora.SPECS)
def test_a_stored_run_on_each_kind_of_corpus_opens_whole_and_resumes_on_its_own_split(stored, name):
    assert_opens_whole_and_resumes(name, corpora.SPECS[name], stored[name])


@pytest.mark.parametrize("name", studies.SPECS)
@pytest.mark.parametrize("stored", STUDIES, ids=lambda folder: folder.name, indirect=True)
def test_a_stored_run_with_a_state_of_its_own_opens_whole_and_resumes(stored, name):
    assert_opens_whole_and_resumes(name, studies.SPECS[name], stored[name])


def assert_opens_whole_and_resumes(name, spec, answers):
    model = lmloom.load(name, device="cpu")
    assert corpora.answer(model) == pytest.approx(answers["stopped"], abs=1e-5)
    assert all(row["flops"] > 0 for row in answers["history"])
    assert_rows_are_kept(model.history, answers["history"])
    model = corpora.resumed(name, spec)
    assert corpora.answer(model) == pytest.approx(answers["finished"], abs=2e-3)
    assert_rows_are_kept(model.history, answers["history"])
    assert_same_figures(model.history[-1]["validation"], answers["last"], 2e-3)


def test_a_stored_benchmark_is_compared(stored):
    (arm,) = lmloom_analysis.compare("base")["arms"]
    assert arm["benchmarks"]["animals"]["acc"]["mean"] == stored["benchmark"]["animals"]["acc"]


def test_a_stored_trial_is_compared(stored):
    arms = lmloom_analysis.compare("trial")["arms"]
    for arm, wanted in zip(arms, stored["trial"]["arms"], strict=True):
        assert_same_figures(arm["validation"], wanted, 1e-6)


def test_the_report_of_a_stored_trial_has_its_verdicts(stored):
    page = html.unescape(lmloom_analysis.report("trial", "page.html").read_text())
    for candidate in stored["trial"]["candidates"]:
        assert all(candidate[key] in page for key in ("name", "verdict", "sentence"))


@pytest.mark.parametrize("name", studies.STUDIES)
@pytest.mark.parametrize("stored", STUDIES, ids=lambda folder: folder.name, indirect=True)
def test_the_report_of_a_stored_study_has_the_fate_of_each_candidate(stored, name):
    page = html.unescape(lmloom_analysis.report(name, "page.html").read_text())
    (candidate,) = stored[name]["candidates"]
    assert candidate["sentence"] in page


@pytest.mark.parametrize("stored", STUDIES, ids=lambda folder: folder.name, indirect=True)
def test_the_best_spec_of_a_stored_campaign_trains_with_its_idea(stored):
    assert stored["campaign"]["adopted"] == [studies.CANDIDATE]
    overrides = {"data.train": "files/corpus.txt", "train.steps": 2}
    model = lmloom.train("campaign/best.toml", overrides=overrides, progress=False)
    assert model.spec.regularizer[0].epsilon == 0
