"""The scaffolds and the tutorial, as packages that pip builds and installs."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import lmloom
import lmloom_devkit

TEMPLATES = Path(lmloom_devkit.__file__).with_name("templates")
KINDS = sorted(path.name for path in TEMPLATES.iterdir() if path.is_dir())


@pytest.fixture
def shell():
    """Runs a command in a new environment, which sees this one's packages and has no network."""
    venv.create(home := Path("venv").absolute())
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (site / "outer.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    python = Path(sysconfig.get_path("scripts", "venv", {"base": home}), Path(sys.executable).name)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_DEPS": "1"}

    def run(line, status=0):
        command = [python, "-m", *shlex.split(line, comments=True)]
        result = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.slow
def test_all_scaffolds_install_and_pass_as_generated(shell):
    folders = {kind: f"my {kind}" for kind in KINDS}
    for kind, folder in folders.items():
        lmloom.new_plugin(folder, kind=kind, name=f"new-{kind}")
    packages = shlex.join(f"./{folder}" for folder in folders.values())
    shell(f"ruff check --isolated --select E,F,B --line-length 100 {packages}")
    shell(f"pip install {packages}")
    Path("test_examples.py").write_text(
        "import lmloom, pytest\n"
        f"@pytest.mark.parametrize(('kind', 'folder'), {list(folders.items())})\n"
        "def test_it(kind, folder):\n"
        "    model = lmloom.train(f'{folder}/example.toml', folder + '/run')\n"
        "    named = f'new-{kind}' in open(folder + '/run/manifest.json').read()\n"
        "    assert named or kind in ('processor', 'drafter', 'family')  # No run has these.\n"
        "    assert model.history[-2]['loss'] < model.history[0]['loss']\n"
    )
    report = shell(f"pytest -v test_examples.py {packages}")
    for kind in KINDS:
        assert report.count(f"test_laws[{kind} new-{kind}") > 3
    assert "skipped" not in report


@pytest.mark.slow
def test_the_tutorial_ends_in_an_installed_plugin(shell, repository, monkeypatch):
    page = (repository / "docs/tutorials/plugin.md").read_text(encoding="utf-8")
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        lines = block.splitlines()
        if language == "python":
            (source := Path(lines[0].removeprefix("# "))).write_text(block)
        elif language == "diff":
            source.write_text(source.read_text().replace(lines[0][1:], lines[1][1:]))
        elif language == "text":
            assert all(line.removesuffix("...") in printed for line in lines)
        for line in lines if language == "sh" else ():
            if line.startswith("cd "):
                monkeypatch.chdir(line[3:])
            else:
                printed = shell(line, status=int("exits with 1" in line))
    assert re.search(r"capped +0.1.0 +lmloom-capped \(editable\)", shell("lmloom plugin list"))
    assert "cap = 10" in Path("runs/first/spec.toml").read_text()
