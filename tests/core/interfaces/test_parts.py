"""Heads, loaders and adapters, as a spec names them and as the core uses them."""

from pathlib import Path

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmloom
from lmloom_huggingface import export
from support import ENCODERS, LINES, assert_same_weights, scrambled, tiny, train
from tasks import from_model, task


def test_a_head_is_named_by_its_type_or_implied_by_the_data():
    tables = [{}, {"type": "labels"}, "transfer:labels"]
    first, *others = (lmloom.check(task("table", head=head))["spec"] for head in tables)
    assert others == [first] * 2
    assert (first["head"]["type"], "outputs" in first["head"]) == ("labels", False)


def test_a_later_layer_names_another_head():
    tagger = {
        "tokenizer": "byte",
        "objective": "kl",
        "head": {"type": "tags", "labels": ["a", "b"]},
    }
    assert lmloom.build(tagger, overrides={"head.type": "labels"}).spec.head.outputs == "labels"
    spec = task("table", head="labels")
    assert lmloom.build(spec, overrides={"head.type": MultiLabel}).spec.head.outputs == "sets"


@pytest.mark.parametrize(
    ("name", "options"),
    [("tokens", []), ("labels", ["labels", "reads"]), ("tags", ["labels"]), ("reward", ["reads"])],
)
def test_a_head_has_only_the_options_that_it_uses(name, options):
    found = [option["name"] for option in lmloom.describe("head", name)["options"]]
    assert [key for key in found if key in ("labels", "reads")] == options


def test_a_model_keeps_its_own_head_for_data_that_implies_the_usual_one():
    Path("parts.py").write_text(
        "import attrs, lmloom\n@attrs.frozen\nclass Mine(lmloom.get('head', 'labels')): ...\n"
        "@lmloom.hookimpl\ndef lmloom_register(registry): registry.add('head', 'mine', Mine)"
    )
    with pytest.MonkeyPatch.context() as patch:
        Path("mine.toml").write_text('[plugins.heads]\nmodule = "parts.py"')
        patch.setenv("LMLOOM_REGISTRY", "mine.toml")
        lmloom.build(task("table", head={"type": "mine", "norm": True})).save("base")
        head = lmloom.check(from_model("base", "table"))["spec"]["head"]
    assert (head["type"], head["norm"]) == ("mine", True)


@pytest.mark.parametrize(
    ("head", "problem"),
    [
        ("lables", 'head.type: no head named "lables". Did you mean "labels"'),
        ({"outputs": "labels"}, "head.outputs: unknown key"),
        ("tags", "it has labels to predict, and the head predicts tags"),
    ],
)
def test_a_wrong_head_is_named(head, problem):
    with pytest.raises(lmloom.SpecError, match=problem):
        lmloom.check(task("table", head=head))


@attrs.frozen(kw_only=True)
class MultiLabel(lmloom.Head):
    """Several numbers for each example, and a pooling with weights of its own."""

    outputs, metrics = "sets", ("exact",)

    def size(self, vocab_size):
        return 2

    def targets(self, example):
        return [
            [float(label == "good"), float("film" in example.texts[0])] for label in example.targets
        ]

    def build(self, blueprint):
        module = super().build(blueprint)
        module.query = nn.Parameter(torch.zeros(blueprint.width))
        return module

    def pool(self, module, hidden, batch):
        weights = (hidden @ module.query).masked_fill(~batch.real_mask, -torch.inf).softmax(1)
        return (weights[..., None] * hidden).sum(1)

    def loss(self, outputs, targets):
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(-1)

    def figures(self, outputs, targets):
        return {"exact": ((outputs > 0) == targets).all(-1).float().mean().item()}


@pytest.mark.slow
def test_a_head_may_have_vectors_for_targets_and_weights_for_pooling():
    model = train(task("table", head=MultiLabel()), "run")
    assert model.summary["validation"]["exact"] == 1
    assert model.head.transform.query.any()
    ((good, film),) = lmloom.load("run", parts=[MultiLabel]).predict("a fine book")["outputs"]
    assert good > 0 > film
    lmloom.testing.check_laws(MultiLabel)


def test_a_head_with_its_own_loss_refuses_what_needs_a_distribution():
    with pytest.raises(lmloom.SpecError, match="sets are no distribution"):
        lmloom.check(task("table", head=MultiLabel(), regularizer=["label-smoothing"]))


@pytest.mark.parametrize(
    ("name", "tables"),
    [
        ("windows", {}),
        ("truncated-bptt", {"encoder": ENCODERS["gru"]}),
        ("length-grouped", {"data": LINES}),
    ],
)
def test_the_default_loader_is_one_that_a_spec_can_name(name, tables):
    assert_same_weights(train(tiny(**tables)), train(tiny(loader=name, **tables)))


def test_a_recurrent_model_can_train_on_shuffled_windows():
    carried = []

    class Watching(lmloom.get("objective", "mle")):
        def loss(self, model, batch):
            carried.append(batch.carry)
            return super().loss(model, batch)

    train(tiny(encoder=ENCODERS["gru"], loader="windows", objective=Watching()))
    assert carried == [None] * 6


@pytest.mark.parametrize(
    ("tables", "problem"),
    [
        ({"loader": "truncated-bptt"}, "recurrent"),
        ({"loader": "windows", "data": LINES}, "running"),
    ],
)
def test_a_loader_refuses_what_it_cannot_serve(tables, problem):
    with pytest.raises(lmloom.SpecError, match=f"loader: it needs.*{problem}"):
        lmloom.check(tiny(**tables))


@pytest.mark.parametrize(
    ("short", "adapter"),
    [
        ({"init": "xavier"}, {"type": "init", "scheme": "xavier"}),
        ({"freeze": 1}, {"type": "freeze", "layers": 1}),
    ],
)
def test_keys_of_the_model_are_short_for_adapters(short, adapter):
    model = train(tiny(adapter=[adapter]))
    assert_same_weights(model, train(tiny(model=short)))
    assert model.score("a") != train(tiny()).score("a")


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(2, base.in_features))
        self.up = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + F.linear(F.linear(x, self.down), self.up)


class Wrapping(lmloom.Adapter):
    """It changes the names of the weights that it wraps."""

    def apply(self, model):
        model.requires_grad_(False)
        for layer in model.encoder.layers:
            layer.feed_forward.down = LowRank(layer.feed_forward.down)


@pytest.fixture
def registered():
    Path("parts.py").write_text(
        f"import sys, lmloom\n@lmloom.hookimpl\ndef lmloom_register(registry):\n"
        f"    registry.add('adapter', 'wrapping', sys.modules[{__name__!r}].Wrapping)"
    )
    Path("registry.toml").write_text('[plugins.mine]\nmodule = "parts.py"')


def test_an_adapter_wraps_trained_weights_and_goes_with_them(registered):
    (base := scrambled(tiny())).save("base")
    spec = {"data": tiny()["data"], "model": {"from": "base"}, "train": tiny()["train"]}
    assert lmloom.build(spec | {"adapter": ["wrapping"]}).score("abc") == base.score("abc")
    tuned = train(spec | {"adapter": ["wrapping"]}, "tuned")
    assert tuned.encoder.layers[0].feed_forward.down.base.weight.equal(
        base.encoder.layers[0].feed_forward.down.weight
    )
    assert (
        base.score("abc") != tuned.score("abc") == lmloom.load("tuned", device="cpu").score("abc")
    )
    assert lmloom.build({"model": {"from": "tuned"}}).score("abc") == tuned.score("abc")
    with pytest.raises(lmloom.LmloomError, match='"wrapping" is part of the trained model'):
        export(tuned, "out")
    dpo = train(from_model("tuned", "preferences"), overrides={"train.steps": 1})
    assert dpo.history[0]["margin"] == pytest.approx(0, abs=1e-5)


def test_a_new_adapter_acts_on_the_trained_weights_wherever_it_is_listed():
    class Pruning(lmloom.Adapter):
        def apply(self, model):
            model.head.weight.data[0] = 0

    scrambled(tiny(adapter=["freeze"])).save("base")
    model = lmloom.build({"model": {"from": "base"}, "adapter": [Pruning(), "freeze"]})
    assert model.head.weight.any(1).tolist() == [False, *[True] * 256]


def test_freezing_is_not_inherited():
    scrambled(tiny(adapter=["freeze"])).save("base")
    assert all(p.requires_grad for p in lmloom.build({"model": {"from": "base"}}).parameters())


def test_an_adapter_that_does_nothing_or_leaves_nothing_to_train_is_refused():
    class Stopping(lmloom.Adapter):
        def apply(self, model):
            model.requires_grad_(False)

    with pytest.raises(lmloom.SpecError, match="would do nothing"):
        lmloom.check(tiny(adapter=[lmloom.Adapter()]))
    with pytest.raises(lmloom.LmloomError, match="nothing to train"):
        lmloom.check(tiny(adapter=[Stopping()]))
