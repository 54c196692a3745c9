import json
import os
from pathlib import Path

import pytest

import lmloom
from support import TAYLOR, project, python, tiny, train


def test_a_one_file_plugin_trains_reloads_and_generates(encoder):
    project()
    model = train(tiny(encoder=encoder, projection={"type": "series", "gain": 2}), "run")
    loaded = lmloom.load("run", device="cpu")
    assert loaded.spec.projection.gain == 2
    assert loaded.score("the dog") == model.score("the dog")
    assert loaded.generate(seed=1, max_tokens=5) == model.generate(seed=1, max_tokens=5)


def test_a_class_gives_its_own_summary():
    project()
    summaries = {part["name"]: part["summary"] for part in lmloom.list_parts("projection")}
    assert summaries["series"] == "The first three terms of exp, normalised."


def test_a_clash_matters_only_where_the_name_is_used():
    project(name="softmax")
    assert lmloom.get("encoder", "lstm")
    assert lmloom.get("projection", "mine:softmax").__name__ == "Series"
    with pytest.raises(lmloom.LmloomError, match=r'"mine:softmax".*\[prefer\]'):
        lmloom.get("projection", "softmax")


def test_prefer_settles_a_clash_and_the_run_remembers_how():
    project('[prefer]\n"projection.softmax" = "mine"', name="softmax")
    assert type(train(tiny(), "run").spec.projection).__name__ == "Series"
    assert '"mine:softmax"' in Path("run/spec.toml").read_text()


@pytest.mark.parametrize(
    "code",
    [
        "raise SystemExit(1)",
        "import not_installed_anywhere",
        TAYLOR + "    raise RuntimeError",
        TAYLOR.replace("lmloom_register", "lmloom_regster"),
        TAYLOR.replace("@lmloom.hookimpl", ""),
        TAYLOR.replace("(registry)", "(register)"),
        TAYLOR + '    registry.add("encoder", "wrong", Series)',
        TAYLOR + '    registry.add("encoder", "wrong", Series())',
        TAYLOR + '    registry.add("encoder", None, "a:B")',
        TAYLOR + '    registry.add("projection", NAME, Series)',
    ],
)
def test_a_broken_plugin_costs_a_warning_and_its_own_parts(code):
    project(code=code)
    with pytest.warns(UserWarning, match='plugin "mine" is left out'):
        names = [part["name"] for part in lmloom.list_parts("projection")]
    assert "softmax" in names
    assert "series" not in names
    (mine,) = (each for each in lmloom.list_plugins() if each["name"] == "mine")
    assert (mine["state"], mine["parts"]) == ("failed", [])
    assert mine["error"].partition(":")[0] in mine["traceback"]


@pytest.mark.parametrize(
    "target", ["absent:Softmax", "exits:Softmax", "json:Softmax", "lmloom_recurrent.encoders:LSTM"]
)
def test_a_broken_part_that_is_named_by_a_string_fails_only_where_it_is_used(monkeypatch, target):
    Path("exits.py").write_text("raise SystemExit(1)")
    monkeypatch.syspath_prepend(".")
    project(code=TAYLOR + f'    registry.add("projection", "broken", "{target}")')
    assert train(tiny(), "run").history
    with pytest.raises(lmloom.SpecError, match='cannot load projection "broken"'):
        train(tiny(projection="broken"))
    with pytest.warns(UserWarning, match='cannot load projection "broken"'):
        assert '"series"' in json.dumps(lmloom.schema())


def test_a_plugin_may_subclass_anothers_part_as_it_is_imported(capsys):
    base = 'lmloom.get("projection", "softmax")'
    project(code='print("noise")' + TAYLOR.replace("lmloom.Projection", base))
    assert issubclass(lmloom.get("projection", "series"), lmloom.get("projection", "softmax"))
    assert capsys.readouterr() == ("", "noise\n")


def test_settings_that_are_edited_take_effect_and_keep_the_classes():
    project(name="softmax")
    mine = lmloom.get("projection", "mine:softmax")
    project("[prefer]\nprojection.softmax = 'mine'", name="softmax")  # without quotes
    os.utime("registry.toml", ns=(1, 1))
    assert lmloom.get("projection", "softmax") is mine


def test_a_preference_that_cannot_be_met_is_an_error():
    project('[prefer]\n"projection.softmax" = "mien"')
    with pytest.raises(lmloom.LmloomError, match='from "mien", which supplies none'):
        lmloom.get("projection", "softmax")


def test_a_disabled_plugin_is_never_imported():
    Path("registry.toml").write_text("[plugins.recurrent]\nenabled = false")
    code = "import lmloom, sys; lmloom.list_parts(); print(*sys.modules)"
    modules = python("-c", code).split()
    assert "lmloom_transformer" in modules
    assert "lmloom_recurrent" not in modules
    assert "torch" not in modules


def test_a_needed_plugin_says_what_to_install():
    Path("registry.toml").write_text(
        '[plugins.recurrent]\nversion = ">=99"\n[plugins.absent]\nsource = "vendor/absent"'
    )
    with pytest.raises(lmloom.SpecError) as caught:
        lmloom.list_parts()
    outdated, absent = caught.value.problems
    assert outdated.endswith("not >=99. Run: pip install 'lmloom-recurrent>=99'")
    assert absent == "plugins.absent: not installed. Run: pip install vendor/absent"


def test_wrong_settings_are_all_reported():
    Path("registry.toml").write_text(
        "[plugins.a]\nenable = false\nversion = 'new'\n[prefer]\nx = 1"
    )
    with pytest.raises(lmloom.SpecError) as caught:
        lmloom.list_parts()
    keys = [problem.partition(":")[0] for problem in caught.value.problems]
    assert keys == ["plugins.a.enable", "plugins.a.version", "prefer.x"]


def test_the_environment_names_other_settings(monkeypatch):
    project()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("LMLOOM_REGISTRY", "../registry.toml")
    assert lmloom.get("projection", "series")


def test_settings_in_a_run_folder_are_never_read(monkeypatch):
    train(tiny(), "run")
    Path("run/parts.py").write_text("import os; os.environ['RAN'] = '1'")
    Path("run/registry.toml").write_text('[plugins.mine]\nmodule = "parts.py"')
    monkeypatch.chdir("run")
    with pytest.warns(UserWarning, match="run folder"):
        lmloom.load(".")
    assert "RAN" not in os.environ


@pytest.mark.parametrize("part", lmloom.list_parts(), ids=lambda part: part["name"])
def test_every_part_and_option_is_documented(part):
    description = lmloom.describe(part["kind"], part["name"])
    assert part["summary"]
    assert description["description"] != part["summary"]
    assert all(option["help"] for option in description["options"])


def test_a_misspelt_plugin_is_not_disabled_in_silence():
    Path("registry.toml").write_text("[plugins.lmloom-RLHF]\nenabled = false")
    with pytest.warns(UserWarning, match='Did you mean "rlhf"'):
        lmloom.list_parts()
