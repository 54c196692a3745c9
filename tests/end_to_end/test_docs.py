"""The documentation's examples, run as printed but for a few steps only."""

import re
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
