"""An edit to whatever a part's behaviour comes from is noticed, and no other."""

import importlib
import sys
import textwrap
from pathlib import Path

import cloudpickle
import pytest

import lmloom
from lmloom import fingerprint
from lmloom_analysis import compare, sweep
from support import TAYLOR, project, python, rediscover, tiny, train

PART = """
@attrs.frozen
class Sharp(Base):
    def log_probs(self, logits):
        return (logits * {}).log_softmax(-1)
"""

# The cells before the part, and the factor that it uses. An edit replaces the number 2.
WAYS = {
    "its method": ("", "2"),
    "a constant": ("GAIN = 2", "GAIN"),
    "a dict": ("CONFIG = {'gain': [2]}", "CONFIG['gain'][0]"),
    "a namespace": ("import types; args = types.SimpleNamespace(gain=2)", "args.gain"),
    "a tensor": ("GAIN = torch.tensor(2, dtype=torch.bfloat16)", "GAIN"),
    "a function's function": ("def f(): return g()\ndef g(): return 2", "f()"),
    "a default": ("def f(gain=2): return gain", "f()"),
    "a closure": ("def make(gain): return lambda: gain\nf = make(2)", "f()"),
    "a comprehension": ("GAIN = 2", "sum([GAIN for _ in 'a'])"),
    "a decorated function": ("@torch.no_grad()\ndef f(): return 2", "f()"),
    "a cached function": ("@functools.cache\ndef f(): return 2", "f()"),
    "a partial": ("f = functools.partial(max, 2)", "f(0)"),
    "a base's constant": ("class Base(Base):\n    gain = 2", "self.gain"),
    "a constant that is handed on": (
        "class Base(Base):\n    gain = 2\n    def hand(self, to): to.gain = self.gain",
        "self.gain",
    ),
    "a base's property": ("class Base(Base):\n    gain = property(lambda self: 2)", "self.gain"),
    "a static method": ("class Tools:\n    @staticmethod\n    def f(): return 2", "Tools.f()"),
    "a torch module": ("class M(torch.nn.Module):\n    def forward(self): return 2", "M()()"),
    "an object": ("@attrs.frozen\nclass C:\n    gain: int\nc = C(2)", "c.gain"),
    "a field's default": ("@attrs.frozen\nclass C:\n    gain: int = 2", "C().gain"),
    "an autograd function": (
        "class F(torch.autograd.Function):\n    forward = staticmethod(lambda ctx, x: 2 * x)",
        "F.apply(logits)",
    ),
    "a dataclass": ("@dataclasses.dataclass\nclass C:\n    gain: int = 2", "C().gain"),
}


def notebook(cells="", factor="2"):
    """Its variables, after cells that leave no source file."""
    variables = {"__name__": "__main__"}
    start = "import attrs, dataclasses, functools, lmloom, torch\nBase = lmloom.Projection\n"
    exec(start + cells + PART.format(factor), variables)
    return variables


def sharp(cells="", factor="2"):
    return notebook(cells, factor)["Sharp"]


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_is_noticed_and_running_the_cells_again_is_not(way):
    edited = [text.replace("2", "3") for text in WAYS[way]]
    first, again, other = (fingerprint(sharp(*cells)()) for cells in (WAYS[way], WAYS[way], edited))
    assert first == again != other


@pytest.mark.parametrize(
    ("cells", "factor"),
    [
        ("import helpers", "helpers.gain()"),
        ("from helpers import gain", "gain()"),
        ("import helpers", "getattr(helpers, 'ga' + 'in')()"),
        ("def f():\n    from helpers import gain\n    return gain()", "f()"),
    ],
)
def test_an_edit_to_a_module_of_the_users_is_noticed(monkeypatch, cells, factor):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = []
    for gain in (2, 2, 3):
        Path("helpers.py").write_text(f"def gain():\n    return {gain}\n")
        monkeypatch.syspath_prepend(Path.cwd())
        found.append(fingerprint(sharp(cells, factor)()))
        del sys.modules["helpers"]
    assert found[0] == found[1] != found[2]


def test_comments_and_code_that_is_not_reached_do_not_count():
    remarks = "# Doubles them.\n\ndef unused(): return 7\ndef f():\n    # Two.\n    return 2"
    assert fingerprint(sharp("def f(): return 2", "f()")()) == fingerprint(sharp(remarks, "f()")())


def test_what_the_part_writes_to_does_not_count():
    cells = """
    CACHE, calls, count = {}, [], 0
    class Tally:
        passes, shapes = 0, []
    def f(logits):
        global count
        count += 1
        Tally.passes += 1
        Tally.shapes.append(logits.shape)
        calls.append(count)
        CACHE[count] = logits
        return 2
    """
    part = sharp(textwrap.dedent(cells), "f(logits)")()
    before = fingerprint(part)
    lmloom.build(tiny(projection=part)).score("a")
    assert fingerprint(part) == before


@pytest.mark.parametrize("body", ["pass", "def step(self): pass"])
def test_using_an_optimizer_of_torchs_kind_is_no_edit(body):
    variables = notebook(f"class Mine(torch.optim.Rprop):\n    {body}", "id(Mine)")
    before = fingerprint(variables["Sharp"]())
    variables["Mine"]([variables["torch"].ones(1)])
    assert fingerprint(variables["Sharp"]()) == before


@pytest.mark.slow
def test_a_worker_that_gets_a_copy_of_the_class_finds_the_same_hash():
    part = sharp(*WAYS["an object"])()
    copy = "import pickle; from lmloom import fingerprint; "
    Path("part.pickle").write_bytes(cloudpickle.dumps(part))
    found = python("-c", copy + "print(fingerprint(pickle.load(open('part.pickle', 'rb'))))")
    assert found.strip() == fingerprint(part)


def test_our_own_parts_have_no_code_of_the_users():
    assert lmloom.check(tiny())["code"] == {}


def test_a_function_that_a_part_holds_counts():
    def code(reward):
        objective = {"type": "grpo", "reward": reward, "max_tokens": 2}
        return lmloom.check(tiny(objective=objective, model={"bias": False}))["code"]

    ones = code(lambda _, answers: [1] * len(answers))
    zeros = code(lambda _, answers: [0] * len(answers))
    assert ones.keys() == zeros.keys() == {'reward "function"'}
    assert ones != zeros


def test_a_sweep_does_not_reuse_the_runs_of_a_class_that_was_edited():
    def state(factor, **options):
        spec = tiny(projection=sharp(factor=factor), train={"steps": 2})
        return sweep(spec, "grid", progress=False, **options)[0]["state"]

    assert [state("2"), state("2")] == ["trained", "kept"]
    with pytest.raises(lmloom.LmloomError, match='the code of projection "Sharp" has changed'):
        state("3")
    assert state("3", overwrite=True) == "trained"


def test_runs_of_an_edited_class_are_arms_of_their_own():
    for seed, factor in enumerate("223"):
        spec = tiny(projection=sharp(factor=factor), seed=seed, train={"steps": 1})
        train(spec, f"runs/{seed}")
    assert sorted(arm["seeds"] for arm in compare("runs")["arms"]) == [[0, 1], [2]]


def test_an_edited_tokenizer_is_not_served_from_the_cache():
    cells = """
    class Mapped(lmloom.get("tokenizer", "char")):
        def fit(self, sample):
            return super().fit([*sample, EXTRA])
    """
    variables, sizes = notebook(textwrap.dedent(cells)), []
    for variables["EXTRA"] in ("", "äöü"):
        sizes.append(lmloom.check(tiny(tokenizer=variables["Mapped"]))["vocab_size"])
    assert sizes[1] == sizes[0] + 3


@pytest.mark.parametrize("how", [{"out": "run", "resume": True}, {"out": "new", "branch": "run"}])
def test_going_on_with_edited_code_is_refused_unless_asked_for_and_then_recorded(how):
    train(tiny(projection=sharp(), train={"steps": 2}), "run")
    edited = tiny(projection=sharp(factor="3"), train={"steps": 3})
    with pytest.raises(lmloom.LmloomError, match=r'projection "Sharp".*--allow-code-change'):
        train(edited, **how)
    train(edited, allow_code_change=True, **how)
    train(edited, how["out"], resume=True, overrides={"train.steps": 4})
    run = lmloom.read_run(how["out"])
    assert [change["step"] for change in run["code_changes"]] == [2]
    assert run["experiment"] != lmloom.check(edited, overrides={"train.steps": 4})["experiment"]
    assert "other code from step 2" in " ".join(compare(how["out"])["notes"])


def test_a_run_does_not_open_with_code_that_gives_other_figures(cli):
    project()
    cli("train", "model.toml", "--set=projection=series", "--out=run")
    Path("edited.py").write_text(TAYLOR.replace("NAME", "'series'").replace("** 2", "** 4"))
    rediscover('[plugins.mine]\nmodule = "edited.py"')
    assert 'projection "series"' in cli("score", "run", "a", status=2)
    assert "has been edited" in cli("train", "--out=run", "--resume", status=2)
    (found,) = cli("score", "run", "a", "--allow-code-change", "--json")
    assert found["log_prob"] == pytest.approx(
        lmloom.load("run", allow_code_change=True).score("a").log_prob
    )


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_library_is_known_by_its_record_in_a_folder_of_any_name(monkeypatch, is_installed):
    name = f"library_{is_installed}"
    Path("vendor", name).mkdir(parents=True)
    Path("vendor", name, "__init__.py").write_text("def scale(): return 1")
    Path("vendor/some-1.0.dist-info").mkdir()
    listed = name if is_installed else "another"
    Path("vendor/some-1.0.dist-info/RECORD").write_text(f"{listed}/__init__.py,,\n")
    monkeypatch.syspath_prepend("vendor")
    library = importlib.import_module(name)

    class Mine(lmloom.Projection):
        def log_probs(self, logits):
            return (logits * library.scale()).log_softmax(-1)

    before = lmloom.fingerprint(Mine())
    library.scale.__code__ = (lambda: 2).__code__
    assert (lmloom.fingerprint(Mine()) == before) == is_installed
