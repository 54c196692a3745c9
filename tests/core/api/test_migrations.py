"""Specs that an earlier release wrote, with keys that have gone since."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

import lmloom
from support import rewrite_manifest, tiny


@pytest.fixture
def stored(repository):
    return repository / "tests/releases/format-1/transformer"


@pytest.fixture
def spec(stored):
    table = tomllib.loads((stored / "spec.toml").read_text())
    return table | {"data": tiny()["data"], "tokenizer": "byte"}


def test_the_spec_file_of_a_stored_run_starts_a_new_one(stored):
    shutil.copy(stored / "spec.toml", "old.toml")
    changes = {"data": tiny()["data"], "tokenizer": "byte"}
    assert lmloom.check({"extends": "old.toml"} | changes)["spec"]["head"]["type"] == "tokens"
    assert lmloom.read_run(stored)["outputs"] == "tokens"


@pytest.mark.parametrize(
    ("positions", "bases"),
    [
        ("rotary", [77, 500]),
        ({"type": "yarn", "fraction": 1.0, "factor": 2.0}, [77, 500]),
        ({"type": "rotary", "base": 9.0, "fraction": 1.0, "factor": 1.0}, [9, 9]),
    ],
)
def test_each_layer_keeps_the_base_that_it_was_trained_with(spec, positions, bases):
    attention = [spec["encoder"]["attention"] | {"rotary_base": base} for base in (77.0, 500.0)]
    spec["encoder"] |= {"layers": 2, "attention": attention, "positions": positions}
    encoder = lmloom.build(spec).spec.encoder
    assert [encoder.positions_at(layer).base for layer in (0, 1)] == bases


def test_an_adapter_that_every_model_has_is_left_out(spec):
    assert lmloom.build(spec | {"adapter": [{"type": "fast-linear"}]}).spec.adapter == ()


@pytest.mark.parametrize(
    ("tables", "advice"),
    [
        ({"encoder": {"attention": {"rotary_base": 500}}}, "Write encoder.positions.base"),
        ({"encoder": {"attention": [{"rotary_base": 500}]}}, "Write encoder.positions.base"),
        ({"head": {"outputs": "tokens"}}, "Write head.type"),
        ({"adapter": ["fast-linear"]}, "Remove it"),
    ],
)
def test_a_spec_written_by_hand_is_told_what_replaces_a_key_that_has_gone(tables, advice):
    with pytest.raises(lmloom.SpecError, match=advice):
        lmloom.check(tiny(**tables))


@pytest.mark.parametrize("layers", [3, 6])
def test_the_bases_go_on_in_turn_over_another_number_of_layers(spec, layers):
    attention = [spec["encoder"]["attention"] | {"rotary_base": base} for base in (77.0, 500.0)]
    spec["encoder"] |= {"layers": 4, "attention": attention, "positions": ["rotary"] * 3}
    encoder = lmloom.check(spec, overrides={"encoder.layers": layers})["spec"]["encoder"]
    assert [table["base"] for table in encoder["positions"]] == ([77, 500] * 3)[:layers]


@pytest.mark.parametrize(("given", "base"), [({}, None), ({"base": 10_000.0}, 10_000)])
def test_a_base_that_was_not_set_is_left_to_the_attention(spec, given, base):
    spec["encoder"]["positions"] = {"type": "rotary", "fraction": 1.0, "factor": 1.0} | given
    assert lmloom.build(spec).spec.encoder.positions.base == base


def test_an_embedding_is_found_in_the_plugin_that_has_it_today():
    lmloom.build(tiny(model={"embedding": {"scaled": True}})).save("run")
    manifest = json.loads(Path("run/manifest.json").read_text())
    (record,) = (part for part in manifest["parts"] if part["kind"] == "embedding")
    record["plugin"] = "objectives"
    rewrite_manifest("run", manifest)
    assert lmloom.load("run").spec.model.embedding.scaled


def test_the_documented_settings_give_a_new_run_the_reading_of_a_stored_one(stored):
    settings = {"held_out_copies": "keep", "held_out_from": "end", "too_long": "truncate"}
    old = tomllib.loads((stored / "spec.toml").read_text())["data"]
    assert lmloom.read_run(stored)["spec"]["data"] == settings | {"strict": False} | old
