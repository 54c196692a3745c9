import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver

import lmloom
from lmloom_analysis import baselines, report, sweep
from lmloom_analysis.diagnostics.wording import overfitting
from support import MASKED, sentences, tiny, train
from tasks import reviews, task

HOSTILE = '<img src="x.png"><script>document.title = "run"</script> é😀\n'


@pytest.fixture
def browser(tmp_path):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_is_whole_offline_and_keeps_text_as_text(browser):
    Path("input.txt").write_text(sentences(100), encoding="utf-8")
    Path("held.txt").write_text(HOSTILE * 3, encoding="utf-8")
    spec = tiny(data={"train": "input.txt", "validation": "held.txt"})
    sweep(spec, "<i>grid", vary={"encoder.layers": [1, 2]}, seeds=2, progress=False)
    report("<i>grid", "page.html")
    browser.get_log("performance")
    browser.get(uri := Path("page.html").resolve().as_uri())

    events = [json.loads(each["message"])["message"] for each in browser.get_log("performance")]
    asked = {e["params"]["request"]["url"] for e in events if "request" in e["params"]}
    assert {url for url in asked if not url.startswith("data:")} == {uri}
    assert browser.get_log("browser") == []
    assert browser.find_elements("css selector", "script, i, img:not([src^='data:'])") == []
    widths = browser.execute_script("return [...document.images].map(i => i.naturalWidth)")
    assert len(widths) == 4 + 2 * 5
    assert all(widths)

    passage = browser.find_element("css selector", ".text")
    assert passage.get_attribute("textContent") == HOSTILE * 3
    titles = browser.execute_script("return [...arguments[0].children].map(s => s.title)", passage)
    run = browser.find_element("css selector", ".arm .quiet").text.removeprefix("From ")
    expected = -lmloom.load(run).score(HOSTILE * 3, eos=False).log_prob
    assert sum(float(title.split()[0]) for title in titles) == pytest.approx(expected, abs=0.5)

    browser.set_window_size(380, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_each_kind_of_run_shows_what_applies_to_it(cli):
    Path("reviews.csv").write_text(reviews(40))
    train(tiny(data={"type": "table", "train": "reviews.csv"}, model={"context": 32}), "runs/task")
    train(tiny(data={"train": "input.txt"}, **MASKED), "runs/masked")
    train(tiny(projection="sparsemax"), "runs/forgetful")
    train(task("conll") | {"train": {"steps": 1}}, "runs/tagger")
    cli("report", "runs", "--out=page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    for once in ("Pseudo-surprisal", "Not guaranteed", "Not shown, exposure"):
        assert page.count(once) == 1
    assert page.count("Predictions") == 2
    assert ".html" in cli("report", "runs", "--out=input.txt", status=2)


def test_the_page_of_one_run_begins_with_a_newcomers_questions(browser):
    Path("input.txt").write_text(sentences(100), encoding="utf-8")
    model = train(tiny(data={"train": "input.txt"}), "<i>run")
    browser.get(report("<i>run", "page.html").resolve().as_uri())
    headings = [each.text for each in browser.find_elements("css selector", "h1, h2")]
    assert headings[:4] == ["<i>run", "How good is it?", "Did it overfit?", "What does it write?"]
    shown = [each.text for each in browser.find_elements("css selector", ".bars td:nth-child(2)")]
    bits = sorted(row["bits_per_byte"] for row in baselines(model).values())
    assert shown == [f"{each:.3f}" for each in bits]
    assert "not ranked" not in browser.page_source
    browser.set_window_size(380, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_the_page_of_one_classifier_has_its_answers_and_no_baselines():
    train(task("table"), "run")
    page = report("run", "page.html").read_text(encoding="utf-8")
    assert ("What does it answer?" in page, "accuracy" in page) == (True, True)
    assert "6-grams" not in page


@pytest.mark.parametrize(
    ("training", "validation", "opening"),
    [
        (2.9, [4.0, 3.0], "No. Its validation loss was still falling"),
        (2.9, [3.0, 3.01], "No. Its validation loss had levelled off"),
        (2.0, [4.0, 3.0], "Somewhat."),
        (2.9, [3.0, 3.0], "No. Its validation loss had levelled off"),
        (1.0, [3.0, 2.5, 2.8], "Perhaps."),
        (1.0, [3.0, 2.5, 2.7, 2.8], "Yes. Its validation loss was lowest at step 1, at 2.500"),
        (1.0, [3.0], "That cannot be told"),
        (1.0, [None, None], "That cannot be told"),
    ],
)
def test_overfitting_goes_by_the_validation_loss_and_then_by_the_gap(training, validation, opening):
    rows = [
        {"step": n, "loss": training, "validation": {"loss": v}} for n, v in enumerate(validation)
    ]
    assert overfitting(rows, comparable=True).startswith(opening)


def test_a_run_that_got_worse_everywhere_or_saw_its_validation_text_did_not_just_overfit():
    rows = [{"step": n, "loss": v, "validation": {"loss": v}} for n, v in enumerate([2, 3, 4])]
    assert overfitting(rows, comparable=True).startswith("No, it got worse on all data.")
    assert "cannot be told" in overfitting(rows, comparable=True, trained_on=1.0)


def test_a_sparse_model_is_judged_by_its_own_loss():
    figures = [{"loss": None, "projection_loss": loss} for loss in (0.4, 0.3)]
    rows = [{"step": n, "loss": 0.3, "validation": v} for n, v in enumerate(figures)]
    assert overfitting(rows, comparable=True).startswith("No. Its validation loss was still")
