"""A run remembers which plugins made it."""

import importlib.metadata
import json
import os
from pathlib import Path

import pytest

import lmloom
from chats import sounds
from support import TAYLOR, project, rediscover, rewrite_manifest, tiny, train


@pytest.fixture
def install(monkeypatch, request):
    """Puts a distribution of one module on the path, as pip would."""
    monkeypatch.syspath_prepend(Path.cwd())

    def do(distribution, version="1.0", *, plugin="mine", part="series", editable=False):
        module = f"{distribution}_{abs(hash(request.node.name))}"
        Path(f"{module}.py").write_text(TAYLOR.replace("NAME", repr(part)))
        (info := Path(f"{distribution}-0.dist-info")).mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[lmloom]\n{plugin} = {module}\n")
        (info / "direct_url.json").write_text(json.dumps({"dir_info": {"editable": editable}}))
        monkeypatch.syspath_prepend(Path.cwd())  # It forgets the folder's listing.
        rediscover()
        return Path(f"{module}.py")

    return do


def record(run="run", kind="projection"):
    parts = json.loads(Path(run, "manifest.json").read_text())["parts"]
    return next(part for part in parts if part["kind"] == kind)


def test_a_run_records_each_parts_distribution_and_goes_on_with_that_version(install):
    install("acme", "1.0")
    train(tiny(projection="series"), "run")
    assert record() | {"source_hash": None} == {
        "kind": "projection", "name": "series", "plugin": "mine",
        "distribution": "acme", "version": "1.0", "file": None, "source_hash": None,
    }  # fmt: skip
    lmloom.load("run")
    install("acme", "1.1")
    lmloom.load("run")  # The part's code is the same.
    with pytest.raises(lmloom.LmloomError, match=r'"mine" was version 1.0 and is now 1.1'):
        train({"data": tiny()["data"]}, "run", resume=True)


@pytest.mark.parametrize("packaged", [False, True])
def test_an_edited_source_is_refused_on_resuming(install, packaged):
    source = install("acme", editable=True) if packaged else project() or Path("parts.py")
    train(tiny(projection="series"), "run")
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    rediscover()  # as in a new process
    lmloom.load("run")  # Line ends are no change.
    source.write_text(source.read_text() + "# edited")
    lmloom.load("run")  # Nor is an edit that this process has not imported.
    rediscover()
    lmloom.load("run")  # A comment changes no output.
    with pytest.raises(lmloom.LmloomError, match='the source of "mine" has been edited'):
        train(tiny(projection="series", train={"steps": 8}), "run", resume=True)


def test_the_corpus_part_is_recorded_although_no_spec_names_it():
    source = Path("corpora.py")
    source.write_text(
        "import lmloom\n"
        "from lmloom_data.corpus import FileCorpora\n"
        "class Mine(FileCorpora): ...\n"
        "@lmloom.hookimpl\n"
        "def lmloom_register(registry): registry.add('corpus', 'mine', Mine, default=True)\n"
    )
    settings = '[plugins.mine]\nmodule = "corpora.py"\n[prefer]\n"corpus.default" = "mine"'
    ours, longer = lmloom.check(tiny())["experiment"], tiny(train={"steps": 8})
    rediscover(settings)
    assert lmloom.check(tiny())["experiment"] != ours
    train(tiny(), "run")
    source.write_text(source.read_text() + "# edited")
    rediscover(settings)
    with pytest.raises(lmloom.LmloomError, match='the source of "mine" has been edited'):
        train(longer, "run", resume=True)
    rediscover("")
    with pytest.raises(lmloom.LmloomError, match='supplies corpus "default" in place of "mine"'):
        train(longer, "run", resume=True)


def test_the_chat_template_is_recorded_for_conversations():
    Path("templates.py").write_text(
        "import lmloom\n"
        "from lmloom_chat.template import Jinja\n"
        "class Mine(Jinja): ...\n"
        "@lmloom.hookimpl\n"
        "def lmloom_register(registry): registry.add('chat_template', 'mine', Mine, default=True)\n"
    )
    sounds("chats.jsonl")
    spec = tiny(model={"context": 128}) | {"data": {"type": "chat", "train": "chats.jsonl"}}
    train(spec, "run")
    rediscover(
        '[plugins.mine]\nmodule = "templates.py"\n[prefer]\n"chat_template.default" = "mine"'
    )
    with pytest.raises(lmloom.LmloomError, match='supplies chat_template "default" in place of'):
        train(spec, "run", overrides={"train.steps": 8}, resume=True)


@pytest.mark.parametrize("plugin", ["presets", "embeddings", "decoding"])
def test_the_error_for_a_missing_default_names_its_plugin(plugin):
    rediscover(f"[plugins.{plugin}]\nenabled = false")
    with pytest.raises(lmloom.LmloomError, match=f"(?s)supplies a default .*lmloom-{plugin}"):
        lmloom.build({"tokenizer": "byte"}).generate("a", max_tokens=1)


def test_a_missing_plugin_says_what_to_install(install):
    install("acme", "1.2")
    train(tiny(projection="series"), "run")
    rediscover("[plugins.mine]\nenabled = false")
    with pytest.raises(lmloom.LmloomError, match=r'plugin "mine". registry.toml disables it'):
        lmloom.load("run")
    os.remove("acme-0.dist-info/entry_points.txt")
    rediscover("")
    with pytest.raises(lmloom.LmloomError, match=r"Run: pip install acme==1.2$"):
        lmloom.load("run")


def test_a_missing_file_is_named_and_its_package_can_take_its_place(install):
    project()
    model = train(tiny(projection="series"), "run")
    rediscover("")
    with pytest.raises(lmloom.LmloomError, match=r'module = "parts.py" under \[plugins.mine\]'):
        lmloom.load("run")
    install("acme", plugin="packaged")
    assert lmloom.load("run", device="cpu").score("a") == model.score("a")


@pytest.mark.parametrize("prefer", ["", '[prefer]\n"projection.softmax" = "mine"'])
def test_a_later_rival_changes_nothing_for_a_run(install, prefer):
    model = train(tiny(projection="softmax"), "run")
    install("acme", part="softmax")
    rediscover(prefer)
    assert lmloom.load("run", device="cpu").score("a") == model.score("a")
    resumed = train(tiny(projection="softmax", train={"steps": 8}), "run", resume=True)
    assert resumed.spec.projection == model.spec.projection
    with pytest.raises(lmloom.LmloomError, match="projection"):
        train(tiny(projection="mine:softmax"), "run", resume=True)


def test_two_plugins_of_one_name_are_told_apart_by_their_distributions(install):
    second, first = install("zeta"), install("acme")
    with pytest.raises(lmloom.LmloomError, match=r'acme and zeta each.*Write "acme:series"'):
        lmloom.get("projection", "series")
    assert lmloom.get("projection", "acme:series").__module__ == first.stem
    train(tiny(projection="zeta:series"), "run")
    assert type(lmloom.load("run").spec.projection).__module__ == second.stem


def test_a_manifest_cannot_put_words_into_the_command():
    train(tiny(), "run")
    text = Path("run/manifest.json").read_text()
    edited = text.replace('"distribution": "', '"distribution": "--index-url ')
    rewrite_manifest("run", json.loads(edited))
    with pytest.raises(lmloom.LmloomError, match=r"damaged.*parts\[0\]"):
        lmloom.load("run")


def test_a_plugin_that_the_bundle_has_too_is_found_once(monkeypatch):
    def install_alone(version):
        (info := Path("lmloom_recurrent-0.dist-info")).mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: lmloom-recurrent\nVersion: {version}\n")
        (info / "entry_points.txt").write_text("[lmloom]\nrecurrent = lmloom_recurrent\n")
        monkeypatch.syspath_prepend(Path.cwd())
        rediscover("")

    install_alone(importlib.metadata.version("lmloom"))
    train(tiny(encoder="lstm"), "run")
    assert record(kind="encoder")["distribution"] == "lmloom"
    install_alone("0.1.0")
    with pytest.warns(UserWarning, match="lmloom-recurrent 0.1.0 have the same files"):
        assert "lstm" not in [part["name"] for part in lmloom.list_parts("encoder")]
