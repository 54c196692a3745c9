"""The examples in the guides and the reference, run as printed but for a few steps only."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pyarrow.parquet
import pytest

import lmloom
import manual_parts
from chats import save_chat_model, sounds
from support import command, python, rediscover, slow_except, tiny, train
from tasks import reviews

PIECES = ["attention", "attention_mod", "norm", "positions", "residual"]
WITH_LAWS = [
    *("tokenizer", "encoder", "projection", "objective", "regularizer", "optimizer"),
    *("head", "loader", "adapter", "embedding", "processor", "kernels", "drafter"),
]


@pytest.fixture
def blocks(repository):
    from pydoc_data.topics import topics

    Path("input.txt").write_text(topics["specialnames"], encoding="utf-8")
    Path("other.txt").write_text(topics["assert"], encoding="utf-8")

    def of(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (repository / page).read_text(), re.DOTALL)

    return of


def test_the_python_page_runs(blocks, briefly):
    lmloom.init(data="input.txt")
    exec("\n".join(blocks("docs/guides/python.md", "python")), {})
    assert lmloom.load("runs/by-hand").spec.encoder.width == 64


@pytest.mark.parametrize("page", ["docs/reference/spec-files.md", "docs/guides/models.md"])
def test_the_specs_are_valid(blocks, page):
    specs = [spec for spec in blocks(page, "toml") if "[data]" in spec]
    assert specs
    for spec in specs:
        Path("model.toml").write_text(spec)
        assert lmloom.check("model.toml")["parameters"] > 0


def test_the_mixture_on_the_data_page_trains(blocks):
    for folder in ("books", "web"):
        Path(folder).mkdir()
    Path("input.txt").rename("books/one.txt")
    pages = Path("other.txt").read_text(encoding="utf-8").splitlines()
    pyarrow.parquet.write_table(pyarrow.table({"text": [*filter(None, pages)]}), "web/0.parquet")
    Path("model.toml").write_text(blocks("docs/guides/data.md", "toml")[-1])
    model = train("model.toml", overrides={"train.steps": 2})
    assert set(model.evaluate()["by_source"]) == {"books", "web"}


@pytest.mark.slow
def test_the_sweeps_page_runs(blocks, cli):
    for line in blocks("docs/guides/sweeps.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line.replace("--seeds 3", ""))[1:])
    names = {}
    exec(blocks("docs/guides/sweeps.md", "python")[0], names)
    assert names["best"]["seeds"] == [0, 1]


def test_the_generation_page_runs(blocks):
    lmloom.build(tiny()).save("runs/first")
    names = {}
    exec(blocks("docs/guides/generation.md", "python")[0], names)
    assert names["first"].result() == names["model"].generate("The dog", max_tokens=40, seed=1)


def test_the_chat_page_runs(blocks, cli):
    save_chat_model()
    sounds("conversations.jsonl", times=3)
    Path("model.toml").write_text(
        re.sub('"hf:.*"', '"hf:hub"', blocks("docs/guides/chat.md", "toml")[0])
    )
    for line in blocks("docs/guides/chat.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line)[1:])
    exec(blocks("docs/guides/chat.md", "python")[0], {})
    assert Path("adapter/adapter_config.json").is_file()


def test_the_tasks_page_runs(blocks, cli):
    lmloom.build(tiny(model={"context": 32})).save("base")
    Path("reviews.csv").write_text(reviews(40))
    Path("more.txt").write_text("so fine")
    first, _, student = blocks("docs/guides/tasks.md", "toml")
    Path("model.toml").write_text(re.sub('"hf:.*"', '"base"', first))
    for line in blocks("docs/guides/tasks.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line)[1:])
    exec(blocks("docs/guides/tasks.md", "python")[0], {"lmloom": lmloom})
    Path("student.toml").write_text(student)
    assert lmloom.check("student.toml")["spec"]["head"]["labels"] == ["bad", "good"]


def test_the_preferences_page_runs(blocks, briefly):
    lmloom.build(tiny(model={"context": 64})).save("runs/base")
    Path("preferences.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n' * 20)
    Path("prompts.txt").write_text("a\n" * 20)
    Path("sums.jsonl").write_text('{"prompt": "2 + 3?", "total": 5}\n' * 20)
    for name, spec in zip(
        ("reward", "dpo", "ppo", "grpo"), blocks("docs/guides/preferences.md", "toml"), strict=True
    ):
        Path("model.toml").write_text(spec)
        assert (
            train("model.toml", f"runs/{name}").evaluate() == lmloom.load(f"runs/{name}").evaluate()
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITH_LAWS)
def test_the_part_on_each_interfaces_page_keeps_its_laws(blocks, kind):
    names = {}
    exec(blocks(f"docs/plugins/{kind}.md", "python")[0], names)
    (part,) = (each for each in names.values() if getattr(each, "kind", None) == kind)
    assert {
        str(each) for each in lmloom.testing.law_outcomes(part) if each.state != "passed"
    } == set()


@pytest.mark.parametrize("kind", slow_except(PIECES, "attention", "norm"))
def test_the_page_of_each_piece_of_the_transformer_trains_as_written(blocks, kind):
    Path("mine.py").write_text(blocks(f"docs/plugins/{kind}.md", "python")[0])
    Path("registry.toml").write_text('[plugins.mine]\nmodule = "mine.py"')
    Path("model.toml").write_text(blocks(f"docs/plugins/{kind}.md", "toml")[0])
    overrides = {"data.train": "other.txt", "tokenizer": "byte", "train.steps": 10}
    losses = [row["loss"] for row in train("model.toml", overrides=overrides).history[:2]]
    assert losses[1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", manual_parts.PLACES)
def test_each_further_plugin_in_the_manual_keeps_its_laws(name):
    manual_parts.install(name)
    lmloom.testing.check_laws(name)


@pytest.mark.slow
def test_the_family_on_its_page_keeps_its_laws_and_a_wrong_one_breaks_them(blocks):
    source = blocks("docs/plugins/family.md", "python")[0]
    wrong = source.replace("False}", 'False, "encoder.residual.type": "parallel"}')
    for name, code in {"right": source, "wrong": wrong.replace("2560", "256")}.items():
        Path(f"{name}.py").write_text(code)
        Path("registry.toml").write_text(f'[plugins.{name}]\nmodule = "{name}.py"')
        found = subprocess.run(
            [sys.executable, "-m", "lmloom", "plugin", "check", name, "--json"], capture_output=True
        )
        failed = {
            law["law"] for law in json.loads(found.stdout)["laws"] if law["state"] != "passed"
        }
        assert failed == (
            {"defaults", "logits", "heads", "export", "greedy"} if name == "wrong" else set()
        )


@pytest.mark.slow
def test_the_family_with_experts_on_its_page_keeps_its_laws(blocks):
    Path("mine.py").write_text(blocks("docs/plugins/family.md", "python")[1])
    Path("registry.toml").write_text('[plugins.mine]\nmodule = "mine.py"')
    for check in lmloom.get("family", "olmoe")().law_checks():
        check()


def test_the_probe_on_its_page_measures(blocks):
    Path("parts.py").write_text(blocks("docs/plugins/probe.md", "python")[0])
    Path("registry.toml").write_text('[plugins.mine]\nmodule = "parts.py"')
    model = train(tiny(tokenizer="byte"))
    figure = lmloom.get("probe", "capitals")().measure(types.SimpleNamespace(model=lambda: model))
    assert figure > model.evaluate()["loss"]


def test_the_other_kinds_of_part_work(blocks, capsys):
    more = '    registry.add("gate", "sigmoid", Sigmoid)\n'
    more += '    registry.add("projection", "gated", Gated)\n'
    Path("parts.py").write_text(more.join(blocks("docs/plugins/others.md", "python")))
    Path("registry.toml").write_text('[plugins.mine]\nmodule = "parts.py"')
    projection, callback = {"type": "gated", "gate": "sigmoid"}, [{"type": "sampler"}]
    model = train(tiny(projection=projection, callback=callback), "models/a")
    assert model.generate("The", max_tokens=20, seed=0).text in capsys.readouterr().out
    assert command("size", "shelf:a") == 0
    assert int(capsys.readouterr().out) == model.summary["parameters"]
    student = tiny(objective={"type": "kl", "teacher": "shelf:a"})
    student["tokenizer"] = {"from": "shelf:a"}
    assert train(student, "student").spec.objective.teacher == "shelf:a"
    assert {each.state for each in lmloom.testing.law_outcomes("mine")} == {"passed"}


def test_the_generated_pages_are_current(repository, monkeypatch):
    monkeypatch.syspath_prepend(repository / "docs")
    for path, text in runpy.run_path(str(repository / "docs/generate.py"))["pages"]():
        assert path.read_text(encoding="utf-8") == text, "run python docs/generate.py"


@pytest.mark.slow
def test_the_site_has_no_broken_link_and_its_search_knows_the_usual_terms(repository):
    shutil.copy(repository / "mkdocs.yml", ".")
    python(repository / "docs/stage.py")
    python("-m", "zensical", "build", "--strict")
    sections = json.loads(Path("site/search.json").read_text())["items"]
    guides = " ".join(each["text"] for each in sections if each["location"].startswith("guides/"))
    for term in ("early stopping", "mixed precision", "gradient checkpointing", "sft", "rope"):
        assert term in guides.lower()
    assert "GRPO on sums" in Path("site/repository/examples/chat/index.html").read_text()


def test_each_methods_line_is_a_valid_spec(repository, blocks):
    page = (repository / "docs/reference/methods.md").read_text(encoding="utf-8")
    lines = re.findall(r"`(\w+ = [^`]*)`", page)
    lmloom.build({"data": {"train": "other.txt"}}).save("runs/teacher")
    assert len(lines) > 30
    for line in lines:
        Path("model.toml").write_text(f'{line}\n[data]\ntrain = "other.txt"')
        assert lmloom.check("model.toml")["parameters"] > 0


def test_the_decoder_and_the_drafter_on_their_pages_generate(blocks, cli):
    train(tiny(), "runs/mine")
    for kind in ("decoder", "drafter"):
        Path(f"{kind}.py").write_text(blocks(f"docs/plugins/{kind}.md", "python")[0])
        rediscover(f'[plugins.{kind}]\nmodule = "{kind}.py"')
        assert cli(*shlex.split(blocks(f"docs/plugins/{kind}.md", "sh")[0])[1:])
