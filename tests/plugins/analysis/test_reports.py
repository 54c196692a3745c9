import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver

import lmloom
from lmloom_analysis import report, sweep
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
