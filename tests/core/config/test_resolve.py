import tomllib
from collections.abc import Callable
from pathlib import Path

import attrs
import pytest
import tomli_w
import torch

import lmloom
from lmloom.cli import parse_overrides
from support import project, sentences, tiny
from unique import write

DATA = '[data]\ntrain = "input.txt"\n[tokenizer]\ntype = "byte"\n'


@pytest.fixture(autouse=True)
def _corpus(_own_folder):
    Path("input.txt").write_text(sentences(100))


def resolved(spec, *settings):
    return lmloom.check(spec, overrides=parse_overrides(settings))["spec"]


def problems(spec, *settings):
    with pytest.raises(lmloom.SpecError) as caught:
        resolved(spec, *settings)
    return caught.value.problems


def test_every_problem_is_reported_at_once():
    text = """
        sed = 1
        [data]
        train = "absent.txt"
        [encoder]
        type = "lsmt"
        [[regularizer]]
        type = "dropout"
        rate = 1.5
        [train]
        steps = 1.9
        batchsize = 4
        device = "cuda:99"
    """
    with pytest.raises(lmloom.SpecError) as caught:
        lmloom.check(write("model.toml", text))
    heading, *lines = str(caught.value).splitlines()
    assert heading == "model.toml has 7 problems:"
    for line in [
        'sed: unknown key. Did you mean "seed"?',
        f"data.train: no file found at {Path('absent.txt').absolute()}",
        'encoder.type: no encoder named "lsmt". Did you mean "lstm"?',
        "regularizer[0].rate: expected a number, at least 0 and below 1, got 1.5",
        "train.steps: expected a whole number, at least 1, got 1.9",
        'train.batchsize: unknown key. Did you mean "batch_size"?',
    ]:
        assert f"  {line}" in lines
    assert 'train.device: there is no device "cuda:99"' in lines[-1]


@pytest.mark.parametrize(
    "setting",
    [
        "model.tie='false'",
        "model.tie=1",
        "model.context=true",
        "model.context='64'",
        "model.context=64.0",
        "model.embedding=3",
        "optimizer.lr=nan",
        "optimizer.lr=inf",
        "optimizer.lr=true",
        "optimizer.lr=[1]",
        "data.validation=1",
        "data.validation=false",
        "data.validation=-0.1",
        "data.train=3",
        "data.train=[]",
        "encoder=3",
        "encoder.type=3",
        "train=3",
        "seed=-1",
    ],
)
def test_nothing_is_coerced(setting):
    (problem,) = problems(write("model.toml", DATA), setting)
    assert problem.startswith(f"{setting.partition('=')[0]} (--set): expected ")


@pytest.mark.parametrize("betas", ["'ab'", "[0.9]", "[0.9, 0.9, 0.9]", "[0.9, 1]"])
def test_a_pair_is_two_valid_numbers(betas):
    spec = write("model.toml", DATA + f"[optimizer]\ntype = 'adamw'\nbetas = {betas}")
    assert problems(spec)[0].startswith("optimizer.betas: expected a list of 2")


def test_a_string_is_not_a_list_of_letters():
    spec = tiny(regularizer=[{"type": "dropout", "sites": "output"}])
    assert problems(spec) == ['regularizer[0].sites: expected a list, each a string, got "output"']


def test_a_whole_number_is_a_fine_float():
    rate = resolved(tiny(optimizer={"lr": 1}))["optimizer"]["lr"]
    assert (rate, type(rate)) == (1.0, float)


def test_a_plain_attrs_validator_keeps_its_field_and_message():
    project()
    spec = tiny(projection={"type": "series", "gain": -2})
    assert problems(spec) == ["projection.gain: must be > 0, got -2.0"]


def test_extends_inherits_and_each_path_is_relative_to_its_own_file():
    write("base/corpus.txt", sentences(50))
    write(
        "base/base.toml", "seed = 3\n" + DATA.replace("input", "corpus") + "[encoder]\nwidth = 64"
    )
    child = 'extends = "../base/base.toml"\n[data]\ntest = "../input.txt"\n[encoder]\nlayers = 3'
    spec = resolved(write("specs/child.toml", child))
    assert (spec["seed"], spec["encoder"]["width"], spec["encoder"]["layers"]) == (3, 64, 3)
    assert Path(spec["data"]["train"]).samefile("base/corpus.txt")
    assert Path(spec["data"]["test"]).samefile("input.txt")


def test_an_override_is_relative_to_the_working_directory():
    spec = resolved(write("specs/model.toml", DATA), "data.train=input.txt")
    assert Path(spec["data"]["train"]).samefile("input.txt")


def test_changing_a_type_drops_the_options_that_the_new_one_lacks():
    write("base.toml", DATA + "[encoder]\ntype = 'transformer'\nheads = 2\nwidth = 48")
    spec = resolved(write("child.toml", "extends = 'base.toml'\nencoder = 'lstm'"))
    assert spec["encoder"]["type"] == "lstm"
    assert "heads" not in spec["encoder"]
    assert spec["encoder"]["width"] == 48


def test_naming_the_plugin_keeps_the_inherited_options():
    spec = resolved(tiny(), "encoder.type=transformer:transformer")
    assert spec["encoder"]["width"] == 16


def test_an_option_of_a_nested_part_needs_no_type():
    spec = resolved(tiny(), "encoder.feed_forward.expansion=2")
    assert spec["encoder"]["feed_forward"]["expansion"] == 2


def test_a_problem_names_the_file_that_it_is_in():
    write("base.toml", DATA + "[model]\ncontext = 0")
    (problem,) = problems(write("child.toml", "extends = 'base.toml'"))
    assert problem.startswith("model.context (base.toml): ")


def test_a_cycle_of_extends_is_refused():
    write("b.toml", "extends = 'a.toml'")
    assert "extending itself" in problems(write("a.toml", "extends = 'b.toml'"))[0]


@pytest.mark.parametrize("key", ["regularizer[0].rate", "regularizer.0.rate"])
def test_an_override_reaches_into_a_list(key):
    spec = resolved(tiny(regularizer=[{"type": "dropout"}] * 2), f"{key}=0.4")
    assert [each["rate"] for each in spec["regularizer"]] == [0.4, 0.1]


def test_an_override_past_the_end_of_a_list_adds_an_entry_which_needs_a_type():
    assert "regularizer[0] (--set): needs a type" in problems(tiny(), "regularizer[0].rate=0.4")[0]
    assert len(resolved(tiny(), "regularizer[0].type=dropout")["regularizer"]) == 1


def test_epochs_replace_inherited_steps_but_cannot_stand_beside_them():
    assert "steps" not in resolved(tiny(), "train.epochs=2")["train"]
    assert problems(tiny(train={"epochs": 2})) == ["train: give steps or epochs, not both"]


@pytest.mark.parametrize(("width", "heads"), [(16, 2), (96, 2), (99, 3), (257, 1), (768, 12)])
def test_the_number_of_heads_fits_the_width(width, heads):
    spec = resolved(tiny(encoder={"type": "transformer", "width": width, "layers": 1}))
    assert spec["encoder"]["heads"] == heads


def test_a_resolved_spec_resolves_to_itself():
    first = resolved(write("model.toml", DATA))
    assert resolved(tomllib.loads(tomli_w.dumps(first))) == first


def test_a_spec_saved_by_notepad_reads_the_same():
    Path("notepad.toml").write_text(DATA, encoding="utf-8-sig", newline="\r\n")
    assert resolved("notepad.toml") == resolved(write("model.toml", DATA))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[data", "not valid TOML.*"),
        (DATA.encode("utf-16"), "not UTF-8"),
        (b"", "data.train: missing"),
    ],
)
def test_an_unreadable_spec_gives_the_cause(content, message):
    Path("model.toml").write_bytes(content)
    with pytest.raises(lmloom.LmloomError, match=message):
        lmloom.check("model.toml")


def test_parts_that_cannot_work_together_are_refused():
    (problem,) = problems(tiny(encoder={"direction": "bidirectional"}))
    assert problem.startswith("objective")
    assert "sees the next token" in problem


def test_a_part_of_the_wrong_kind_is_refused():
    softmax = lmloom.get("projection", "softmax")()
    assert problems(tiny(encoder=softmax)) == ['encoder: Softmax is not a part of kind "encoder"']


def test_an_override_changes_one_option_of_a_part_object():
    lstm, dropout = lmloom.get("encoder", "lstm"), lmloom.get("regularizer", "dropout")
    spec = tiny(encoder=lstm(width=24), regularizer=[dropout(sites=("output",))])
    spec = resolved(spec, "encoder.layers=3", "regularizer[0].rate=.5")
    assert spec["encoder"] == {"type": "lstm", "width": 24, "layers": 3}
    assert spec["regularizer"] == [
        {"type": "dropout", "rate": 0.5, "sites": ["output"], "across_time": False}
    ]
    assert (
        resolved(tiny(encoder=lstm(width=24)), "encoder.type=transformer")["encoder"]["width"] == 24
    )


def test_a_part_object_is_checked_as_its_table_would_be():
    (problem,) = problems(tiny(tokenizer=lmloom.get("tokenizer", "char")(unseen="byte")))
    assert problem == 'tokenizer.unseen: expected one of "bytes", "error", got "byte"'


def test_a_class_stands_for_its_defaults_and_python_only_options_pass():
    @attrs.frozen
    class Shaped(lmloom.Projection):
        shape: Callable = abs

        def log_probs(self, logits):
            return self.shape(logits).log_softmax(-1)

    assert lmloom.build(tiny(projection=Shaped)).spec.projection == Shaped()
    assert (
        lmloom.build(tiny(projection=Shaped(shape=torch.tanh))).spec.projection.shape is torch.tanh
    )


def test_slips_in_a_new_part_are_refused():
    class NoLog(lmloom.Projection):
        def log_probs(self, logits):
            return logits.softmax(-1)

    class Misspelt(lmloom.Regularizer):
        def logits_penalty(self, logits):
            return logits.square().sum(-1)

    assert "would do nothing" in problems(tiny(regularizer=[Misspelt()]))[0]
    with pytest.raises(lmloom.LmloomError, match="must give log-probabilities"):
        lmloom.check(tiny(projection=NoLog()))


def test_a_scale_that_would_be_ignored_is_refused():
    assert "init_scale needs init" in problems(tiny(model={"init_scale": 1}))[0]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("data.train = “a.txt”", "a.txt”\nUse straight quotes"),
        (r'data.train = "C:\Users\a.txt"', "Write paths with /"),
        (r'data.train = "data\news.txt"', "Write paths with /"),
        ("data.validation = 0,1", "written 0.1"),
        ('data = {train = "model.toml", validation = "10%"}', "written 0.1"),
        ("data.stream = False", "true or false"),
        ("encoder = lstm", "in quotes"),
        ("model.context = 9_000_000", "at most 2,097,152"),
    ],
)
def test_a_slip_in_typing_gets_its_remedy(line, advice):
    Path("model.toml").write_text(line + "\n", encoding="utf-8")
    with pytest.raises(lmloom.LmloomError, match=advice):
        lmloom.check("model.toml")


@pytest.mark.parametrize(
    ("plugin", "tables"),
    [("embeddings", {}), ("objectives", {}), ("optimizers", {"model": {"freeze": 1}})],
)
def test_a_missing_default_part_names_the_plugin_to_install(plugin, tables):
    Path("registry.toml").write_text(f"[plugins.{plugin}]\nenabled = false")
    parts = {"preset": Bare(), "projection": "softmax", "objective": "mle"}
    with pytest.raises(lmloom.LmloomError, match=f"install lmloom-{plugin}"):
        lmloom.build(tiny(**parts, **tables))


class Bare(lmloom.Preset):
    def fill(self, corpus, given):
        return {}


def test_the_laws_need_no_plugin_but_those_that_the_devkit_declares():
    needed = {"devkit", "data", "embeddings", "objectives"}
    names = {plugin["name"] for plugin in lmloom.list_plugins()} - needed
    part = lmloom.get("regularizer", "entropy")()
    Path("registry.toml").write_text("".join(f"plugins.{name}.enabled = false\n" for name in names))
    lmloom.testing.check_laws(part)


def test_a_word_names_a_file_unless_the_readers_option_takes_that_word():
    Path("a.txt").write_text("The dog sat.\n" * 200)
    mixture = {"type": "mixture", "sources": [{"name": "a", "train": "a.txt"}]}
    assert lmloom.check(tiny() | {"data": mixture | {"validation": "auto"}})
    with pytest.raises(lmloom.SpecError, match=r"data\.validation: .*auto"):
        lmloom.check(tiny() | {"data": {"train": "a.txt", "validation": "auto"}})
