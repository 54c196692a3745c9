"""A program that follows the manual of the last release keeps working."""

import collections
import os
import re
import runpy
import shlex
from pathlib import Path

import pytest

import lmloom
from releases import manual
from releases.manual import Change, assert_explained, blocks, release
from support import python, sentences, train

PLUGIN_PAGES = [
    *("adapter", "attention", "attention_mod", "embedding", "encoder", "family", "head", "kernels"),
    *("loader", "norm", "objective", "optimizer", "others", "positions", "processor"),
    *("projection", "regularizer", "residual", "tokenizer"),
]
PAGES = [*(f"plugins/{name}" for name in PLUGIN_PAGES), "tutorials/first-idea"]
FILES = {
    "input.txt": "the loom hums\nthe weaver sings\n" * 20,
    "table.csv": "text,label\n" + "fine,a\npoor,b\n" * 10,
    "tags.conll": "Ada B-PER\nwove O\n\n" * 20,
    "pairs.tsv": "source\ttarget\n" + "eins\tone\n" * 20,
    "nbest.jsonl": '{"ref": "a", "hyps": [{"text": "a", "score": 0}]}\n',
    "chats.jsonl": '{"prompt": "a", "completion": "b"}\n' * 20,
    "minimal.jsonl": '{"sentence_good": "a", "sentence_bad": "b"}\n',
    "llama.toml": 'preset = "llama"\ntokenizer = "word"\ntrain.steps = 1\ndata.train = "input.txt"',
    "other.txt": "a shuttle flies\nthe warp is taut\n" * 20,
    "mixed.toml": 'tokenizer = "byte"\nencoder.width = 8\ntrain.steps = 1\n'
    'data = {type = "mixture", sources = ['
    '{name = "a", train = "input.txt"}, {name = "b", train = "other.txt"}]}',
    "tiny.toml": 'tokenizer = "byte"\nencoder.width = 8\ntrain.steps = 1\n'
    'data = {train = "input.txt", test = 0.1}',
}
COMMANDS = """
init new.toml --data input.txt
check tiny.toml
train tiny.toml --out run
train tiny.toml --out sparse --set projection=sparsemax
train tiny.toml --out masked --set objective=mlm
train tiny.toml --out labels --set data.type=table --set data.train=table.csv
train tiny.toml --out tags --set data.type=conll --set data.train=tags.conll \
--set train.steps=30
train tiny.toml --out answers --set data.type=pairs --set data.train=pairs.tsv
check mixed.toml
train mixed.toml --out mixed
train llama.toml --out llama
train llama.toml --out bytes --set tokenizer=byte
export llama --to exported
export bytes --to exported.gguf
check tiny.toml --set data.type=chat --set data.train=chats.jsonl
chat run a --max-tokens 1
eval run
eval sparse
eval llama
eval mixed
eval masked --pseudo-perplexity
eval answers
eval labels
eval tags
score run a --per-token
generate run --input minimal.jsonl --samples 2 --max-tokens 1 --set data.field=sentence_good
fill masked [MASK]
rescore run nbest.jsonl
rescore run nbest.jsonl --summary
predict labels fine
predict tags 'Ada wove'
predict answers eins
tokenize run a
list
describe encoder lstm
plugin list
plugin check decoding
plugin new mine --kind projection --name mine
inspect tightness run --samples 1 --max-tokens 1
inspect gradients run
inspect exposure run
inspect neighbors run
sweep tiny.toml --out grid
compare grid mine --test
runs grid
cache
check --data input.txt --budget '20k tokens'
report grid --out page.html --details 0
"""


def follow(page):
    """Save a page's code as the plugin `mine`, and return what has laws: it, and other classes."""
    code = blocks(release()[f"docs/{page}.md"], "python")
    Path("mine.py").write_text("\n".join(code))
    names = runpy.run_path("mine.py")
    subjects = []
    for block in code:
        if "lmloom_register" in block:
            Path("registry.toml").write_text('[plugins.mine]\nmodule = "mine.py"')
            subjects.append("mine")
        else:
            classes = (names[name] for name in re.findall(r"^class (\w+)", block, re.MULTILINE))
            subjects += [cls for cls in classes if issubclass(cls, lmloom.Part)]
    return subjects


def test_every_plugin_page_is_tried():
    pages = {Path(path).stem for path in release() if path.startswith("docs/plugins/")}
    assert pages == {"README", *PLUGIN_PAGES}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs_and_its_spec_trains(page):
    subjects = follow(page)
    assert subjects
    specs = [spec for spec in blocks(release()[f"docs/{page}.md"], "toml") if "[data]" in spec]
    for spec in specs:
        Path("input.txt").write_text(sentences(200))
        Path("model.toml").write_text(spec)
        small = {"tokenizer": "byte", "train.steps": 2, "train.batch_size": 2, "model.context": 16}
        assert train("model.toml", overrides=small).summary["steps"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_parts_of_a_page_keep_their_laws(page):
    outcomes = [law for subject in follow(page) for law in lmloom.testing.law_outcomes(subject)]
    assert outcomes
    assert [str(law) for law in outcomes if law.state == "failed"] == []


@pytest.fixture
def ideas():
    """The release's examples/ideas as the working directory, and an environment that has it."""
    for path, text in release().items():
        if path.startswith("examples/ideas/"):
            copy = Path(path).relative_to("examples/ideas")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    python("-m", "pip", "install", *offline, "--target", "site", ".")
    return os.environ | {"PYTHONPATH": str(Path("site").absolute())}


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["not test_laws", "test_laws"])
def test_the_ideas_pass_their_own_tests(ideas, chosen):
    python("-m", "pytest", "tests", "-k", chosen, env=ideas)


@pytest.mark.slow
def test_the_specs_of_the_ideas_are_valid(ideas):
    specs = [path for path in Path("specs").glob("*.toml") if path.stem != "regression"]
    Path("specs/input.txt").write_text(sentences(200))
    script = "import lmloom, sys; [lmloom.check(path) for path in sys.argv[1:]]"
    python("-c", script, *specs, env=ideas)


FINDERS = [
    manual.python_changes,
    manual.mention_changes,
    manual.word_changes,
    manual.spec_changes,
    manual.command_changes,
]


@pytest.mark.parametrize("changes", FINDERS)
def test_each_name_remains_or_has_its_upgrade_step(changes):
    assert_explained(changes())


@pytest.mark.slow
def test_each_json_field_remains_or_has_its_upgrade_step(cli):
    for name, text in FILES.items():
        Path(name).write_text(text)
    outputs = collections.defaultdict(list)
    for words in map(shlex.split, COMMANDS.strip().splitlines()):
        command = " ".join(words[:2]) if words[0] == "plugin" else words[0]
        outputs[command] += cli(*words, "--json")
    outputs["read_run"] = [lmloom.read_run("run")]
    # The tests of these two commands check their fields, as they take long to set up.
    assert manual.shown_fields().keys() - outputs.keys() == {"trial", "benchmark"}
    assert_explained(
        change for command in outputs for change in manual.field_changes(command, outputs[command])
    )


def test_breaks_of_the_python_api_are_found(monkeypatch):
    def load(model, checkpoint="latest", *, device, parts=(), weights="float32"): ...

    def build(overrides, spec): ...

    monkeypatch.delattr(lmloom.Model, "generate")
    monkeypatch.delattr(lmloom.Layout, "pick")
    monkeypatch.setattr(lmloom, "load", load)
    monkeypatch.setattr(lmloom, "build", build)
    assert set(manual.python_changes()) >= {
        Change("lmloom.Model", "generate"),
        Change("lmloom.load", "checkpoint", "has another default"),
        Change("lmloom.load", "device", "is now required"),
        Change("lmloom.build", "spec", "has another place"),
        Change("lmloom.build", "weights"),
    }
    assert Change("lmloom.Layout", "pick") in set(manual.mention_changes())
    with pytest.raises(AssertionError, match=r"lmloom\.Model: generate is gone"):
        assert_explained(manual.python_changes())


def test_a_lost_part_command_option_or_field_is_found():
    Path("registry.toml").write_text("plugins.lora.enabled = false\nplugins.chat.enabled = false")
    assert Change("adapter", "lora") in set(manual.spec_changes())
    assert Change("lmloom", "serve") in set(manual.command_changes())
    shown = [["`rate`", "`0.1`", "a number"], ["`at`", "", 'one of "a", "b"'], ["`p`", "", ""]]
    now = [["`rate`", "`0.2`", "a number"], ["`at`", "", 'one of "a"']]
    assert set(manual.option_changes("noise", shown, now)) == {
        Change("noise", "rate", "has another default"),
        Change("noise.at", "b"),
        Change("noise", "p"),
    }
    assert manual.field_changes("chat", [{"text": "a"}]) == [Change("chat", "finish")]


@pytest.mark.parametrize(
    ("release_name", "section", "step", "explains"),
    [
        ("Unreleased", "Names that have gone", "**You call `Model.save`.** Do not.", True),
        ("Unreleased", "Names that have gone", "**You call `save`.** Do not.", False),
        ("Unreleased", "Names that have gone", "**You call `keep`.** Call `Model.save`.", False),
        ("Unreleased", "Runs", "**You call `Model.save`.** It is faster.", False),
        ("0.2.0", "Names that have gone", "**You call `Model.save`.** Do not.", False),
    ],
)
def test_only_a_step_about_a_name_explains_its_loss(release_name, section, step, explains):
    changelog = f"## {release_name}\n\n### Upgrading\n\n#### {section}\n\n- {step}\n"
    assert (manual.unexplained([Change("lmloom.Model", "save")], changelog) == []) == explains
