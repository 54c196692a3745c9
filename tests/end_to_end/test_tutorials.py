"""The README and the tutorials, followed from top to bottom as a reader would."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

import lmloom
from chats import save_chat_model
from support import python

NUMBER = r"-?\d+\.\d+"


def blocks(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    return re.findall(r"```(\w+)\n(.*?)```", re.sub(r"hf:[\w./-]+", "hf:hub", text), re.DOTALL)


@pytest.fixture
def follow(repository, cli):
    """Gives what the page shows as output, and what was printed. A warning would be an error."""

    def run(line):
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            return python(repository / words[0], *words[1:])
        if program == "printf":
            Path(words[-1]).write_text(words[0].replace("\\n", "\n"))
        return cli(*words) if program == "lmloom" else ""

    def call(page, change=str):
        Path("model.toml").unlink()
        shown = printed = ""
        for language, block in blocks(repository / page):
            if file := re.match(r"# (\w+\.(py|toml))\n", block):
                Path(file[1]).write_text(block)
            elif language == "python":
                exec(block, {})
            elif language == "sh":
                printed += "".join(run(change(line)) for line in block.splitlines())
            elif language == "text":
                shown += block
        return shown, printed

    return call


def words(text):
    """But for the progress, which goes to standard error."""
    return set(re.findall("[A-Za-z]+", re.sub(r"(?m)^(Training|step) .*", "", text)))


@pytest.mark.slow
def test_the_first_model(follow, briefly):
    shown, printed = follow("docs/tutorials/first-model.md")
    assert words(shown) - words(printed) == set()
    assert lmloom.load("runs/lstm").spec.encoder.width == 256


def test_the_chat_model(follow, briefly):
    save_chat_model()
    shown, printed = follow("docs/tutorials/chat-model.md")
    assert all("⟦Return the absolute value of the argument." in each for each in (shown, printed))
    assert Path("adapter/adapter_config.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorials/first-idea.md"])
def test_the_first_idea_gets_a_verdict(follow, page, monkeypatch):
    _, printed = follow(page, lambda line: line.replace("3e13", "3e11"))
    assert re.search(r'(better|same|unclear): +encoder.attention.mods=\["smear"\]', printed)
    assert "<img" in Path("runs/smear/report.html").read_text(encoding="utf-8")


class Roughly(doctest.OutputChecker):
    """Training rounds otherwise on another processor."""

    def check_output(self, want, got, optionflags):
        expected, found = ([*map(float, re.findall(NUMBER, each))] for each in (want, got))
        alike = re.sub(NUMBER, "#", want) == re.sub(NUMBER, "#", got)
        return alike and found == pytest.approx(expected, abs=0.035)


@pytest.mark.slow
def test_the_theory_prints_what_its_page_shows(repository):
    source = "\n".join(block for _, block in blocks(repository / "docs/tutorials/theory.md"))
    test = doctest.DocTestParser().get_doctest(source, {}, "theory", None, 0)
    failed, attempted = doctest.DocTestRunner(Roughly(), verbose=False).run(test)
    assert (failed, attempted > 40) == (0, True)
