"""What becomes of a part's options when its type changes, and what presets make of its spelling."""

from pathlib import Path

import attrs
import pytest

import lmloom
from lmloom_analysis import sweep
from lmloom_transformer.layers import FeedForward
from support import scrambled, slow, tiny
from tasks import task

LSTM = {"type": "lstm", "width": 32, "layers": 1}
Transformer = lmloom.get("encoder", "transformer")


@attrs.frozen
class Mine(Transformer):
    norm_eps: float = 1e-3


@attrs.frozen
class Wide(lmloom.get("feed_forward", "mlp")):
    pass


def checked(spec, **changes):
    return lmloom.check(spec, **changes)["spec"]


@pytest.mark.parametrize("encoder", [LSTM, lmloom.get("encoder", "lstm")(width=32, layers=3)])
@pytest.mark.parametrize("key", ["encoder.type", slow("encoder")])
def test_in_a_sweep_another_type_keeps_the_sizes(encoder, key):
    spec = tiny(encoder=encoder, train={"steps": 1})
    runs = sweep(spec, "grid", vary={key: ["transformer", "gru"]}, progress=False)
    found = [lmloom.read_run(run["folder"])["spec"]["encoder"] for run in runs]
    layers = 1 if encoder is LSTM else 3
    assert [(each["width"], each["layers"]) for each in found] == [(32, layers)] * 2


def test_sizes_from_an_override_are_kept_and_the_variants_own_come_first():
    variant = {"encoder": {"type": "gru", "layers": 3}}
    found = checked(tiny(encoder=LSTM), overrides={"encoder.width": 8}, variant=variant)
    assert found["encoder"] == {"type": "gru", "width": 8, "layers": 3}


@pytest.mark.parametrize("own", [{}, {"encoder": {"type": "transformer", "norm": "rms"}}])
@pytest.mark.parametrize("key", ["encoder.type", "encoder"])
def test_a_subclass_keeps_every_option_of_the_user_and_the_preset(own, key):
    spec = {"data": tiny()["data"], "tokenizer": "byte"} | own
    before, after = checked(spec)["encoder"], checked(spec, variant={key: Mine})["encoder"]
    assert before["width"] == 64
    assert after == before | {"type": "python:Mine", "norm_eps": 1e-3}


@pytest.mark.parametrize("key", ["encoder.feed_forward", "encoder.feed_forward.type"])
def test_a_part_inside_another_keeps_its_options_too(key):
    spec = tiny(encoder={"feed_forward": {"type": "mlp", "expansion": 2, "gated": True}})
    found = checked(spec, variant={key: Wide})["encoder"]["feed_forward"]
    assert (found["type"], found["expansion"], found["gated"]) == ("python:Wide", 2, True)


@pytest.mark.parametrize("layer", ["overrides", "variant"])
def test_a_rate_that_may_not_suit_the_new_optimizer_has_to_be_given_again(layer):
    spec, swap = tiny(optimizer={"type": "adam", "lr": 0.002}), {"optimizer.type": "muon"}
    with pytest.raises(lmloom.SpecError, match=r"optimizer.lr: 0.002 was set for Adam.*Muon"):
        checked(spec, **{layer: swap})
    assert checked(spec, **{layer: swap | {"optimizer.lr": 0.05}})["optimizer"]["lr"] == 0.05
    assert checked(spec, **{layer: swap | {"optimizer.lr": None}})["optimizer"]["lr"] == 0.02
    assert checked(spec, **{layer: {"optimizer": "adamw"}})["optimizer"]["lr"] == 0.002


@pytest.mark.parametrize("key", ["encoder.type", "encoder"])
def test_an_override_keeps_the_users_sizes(key):
    found = checked(tiny(encoder=LSTM | {"layers": 3}), overrides={key: "gru"})
    assert found["encoder"] == {"type": "gru", "width": 32, "layers": 3}


def test_an_override_keeps_an_option_that_means_the_same():
    spec = tiny(schedule={"type": "linear", "warmup": 3})
    assert checked(spec, overrides={"schedule": "cosine"})["schedule"]["warmup"] == 3


def test_extends_does_likewise():
    Path("base.toml").write_text('tokenizer = "byte"\nencoder = {type = "lstm", width = 8}')
    assert lmloom.build({"extends": "base.toml", "encoder": "gru"}).spec.encoder.width == 8


@pytest.mark.parametrize(
    ("kind", "name"),
    [("objective", "rlhf:dpo"), ("objective", "objectives:mlm"), ("optimizer", "optimizers:gd")],
)
def test_presets_go_by_the_part_and_not_by_its_spelling(kind, name):
    spec, cls = {"data": tiny()["data"], "tokenizer": "byte"}, lmloom.get(kind, name)
    if name == "rlhf:dpo":
        scrambled(tiny()).save("base")
        spec = {"data": task("preferences")["data"], "model": {"from": "base"}}
    subclass = attrs.frozen(type("Mine", (cls,), {}))
    spellings = [name.partition(":")[2], name, cls, cls(), {"type": cls()}, subclass()]
    plain, *others = (checked(spec | {kind: each}) | {kind: None} for each in spellings)
    assert others == [plain] * 5


def test_an_outside_preset_sees_the_plain_name():
    seen = []

    class Watching(lmloom.get("preset", "default")):
        def fill(self, corpus, given):
            seen.append(given["encoder"]["type"])
            return super().fill(corpus, given)

    lmloom.build(tiny(preset=Watching(), encoder="recurrent:gru"))
    assert set(seen) == {"gru"}


def test_a_part_keeps_them_in_an_option_that_is_not_named_for_its_kind():
    @attrs.frozen
    class Renamed(Transformer):
        mixer: FeedForward = Transformer().feed_forward

    spec = tiny(encoder={"type": Renamed, "mixer": {"type": Wide, "expansion": 2}})
    assert checked(spec, variant={"encoder.mixer": "mlp"})["encoder"]["mixer"]["expansion"] == 2


def test_a_variant_may_be_a_file_with_paths_of_its_own_that_extends_the_spec():
    Path("ideas").mkdir()
    Path("input.txt").write_text("the loom hums\n" * 50)
    Path("ideas/held.txt").write_text("a weaver")
    Path("base.toml").write_text('data.train = "input.txt"\nencoder.width = 24\nseed = 1')
    idea = 'extends = "../base.toml"\nencoder = "gru"\ndata.validation = "held.txt"'
    Path("ideas/gru.toml").write_text(idea)
    variant = {"extends": "ideas/gru.toml", "encoder.layers": 3}
    spec = lmloom.check("base.toml", overrides={"seed": 2}, variant=variant)["spec"]
    assert [spec["encoder"][key] for key in ("type", "width", "layers")] == ["gru", 24, 3]
    assert (spec["seed"], Path(spec["data"]["validation"]).parent.name) == (2, "ideas")


def test_an_option_is_set_on_a_class_as_on_a_name_or_an_object():
    wide = {"encoder.width": 24}
    for spec, overrides in [
        (tiny(encoder=Mine), wide),
        (tiny(encoder="gru"), {"encoder": Mine} | wide),
    ]:
        encoder = lmloom.build(spec, overrides=overrides).spec.encoder
        assert (type(encoder), encoder.width) == (Mine, 24)
