"""The documentation's examples, run as printed but for a few steps only."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import lmloom
from lmloom._cli.app import run
from lmloom._interfaces.part import options_of
from lmloom._spec.schema import ModelOptions, TrainOptions
from support import tiny, train


@pytest.fixture
def blocks(repository, monkeypatch):
    from pydoc_data.topics import topics

    Path("input.txt").write_text(topics["specialnames"], encoding="utf-8")
    Path("other.txt").write_text(topics["assert"], encoding="utf-8")
    monkeypatch.setattr(TrainOptions, "total_steps", lambda *_: 2)

    def of(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (repository / page).read_text(), re.DOTALL)

    return of


@pytest.mark.parametrize("page", ["README.md", "docs/quick-start.md"])
def test_the_commands_and_the_python_run(blocks, page):
    commands = re.findall(r"^lmloom (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert commands
    for command in commands:
        with pytest.raises(SystemExit, match="0"):
            run(shlex.split(command))
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert isinstance(names["model"], lmloom.Model)


@pytest.mark.parametrize("page", ["README.md", "docs/specs.md"])
def test_the_first_spec_is_valid(blocks, page):
    Path("model.toml").write_text(blocks(page, "toml")[0])
    assert lmloom.check("model.toml")["parameters"] > 0


def test_the_plugin_trains(blocks):
    Path("noise.py").write_text(blocks("docs/architecture.md", "python")[0])
    Path("registry.toml").write_text('[plugins.noise]\nmodule = "noise.py"')
    noisy, plain = train(tiny(regularizer=["noise"])), train(tiny())
    assert noisy.history[-2]["loss"] != plain.history[-2]["loss"]


@pytest.mark.parametrize("table", [ModelOptions, TrainOptions, lmloom.get("data", "text")])
def test_the_spec_page_has_every_key(repository, table):
    rows = re.findall(r"^\| (`.*?) \|", (repository / "docs/specs.md").read_text(), re.MULTILINE)
    assert set(options_of(table)) <= set(re.findall(r"`(\w+)`", "".join(rows)))


def test_the_reference_of_parts_is_current(repository):
    lines = runpy.run_path(str(repository / "docs/make_parts.py"))["lines"]
    assert (repository / "docs/parts.md").read_text(encoding="utf-8") == "\n".join(lines())


def test_each_methods_line_is_a_valid_spec(repository, blocks):
    page = (repository / "docs/methods.md").read_text(encoding="utf-8")
    lines = re.findall(r"`(\w+ = [^`]*)`", page)
    lmloom.build({"data": {"train": "other.txt"}}).save("runs/teacher")
    assert len(lines) > 30
    for line in lines:
        Path("model.toml").write_text(f'{line}\n[data]\ntrain = "other.txt"')
        assert lmloom.check("model.toml")["parameters"] > 0
