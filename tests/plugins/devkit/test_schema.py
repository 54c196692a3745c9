"""The JSON Schema agrees with lmloom's own reader, by the word of the jsonschema package."""

import functools
import tomllib
from pathlib import Path

import jsonschema
import pytest

import lmloom
from support import project, tiny
from unique import prose


@functools.cache
def validator():
    jsonschema.Draft7Validator.check_schema(schema := lmloom.schema())
    return jsonschema.Draft7Validator(schema)


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        ('encoder = "lstm"', True),
        ('encoder = {type = "recurrent:lstm", width = 8}', True),
        ("encoder = {heads = 2}", True),
        ('encoder = {feed_forward = {type = "mlp", activation = "gelu"}}', True),
        ('regularizer = [{type = "dropout", sites = ["output"]}, "entropy"]', True),
        ('optimizer = {type = "adam", lr = 1, betas = [0, 0.5]}', True),
        ('data = {train = ["a", "b"], validation = 0.5, test = "c"}', True),
        ('preset = "lstm"', True),
        ('encoder = "lsmt"', False),
        ('encoder = {type = "lstm", heads = 2}', False),
        ("encoder = {width = 1.5}", False),
        ('encoder = {feed_forward = {activation = "tanh"}}', False),
        ('regularizer = [{type = "dropout", rate = 1}]', False),
        ('optimizer = {type = "adam", lr = 0}', False),
        ('optimizer = {type = "adam", betas = [0.5]}', False),
        ('model = {tie = "true"}', False),
        ("trian = {}", False),
    ],
)
def test_the_schema_and_the_reader_agree(line, valid):
    spec = tomllib.loads(line)
    for seed, name in enumerate("abc"):
        Path(name).write_text(prose(20, seed))
    try:
        accepted = bool(lmloom.check({"data": {"train": "a"}, "tokenizer": "byte"} | spec))
    except lmloom.SpecError:
        accepted = False
    assert validator().is_valid(spec) == accepted == valid


def test_the_examples_and_a_runs_own_spec_are_valid(repository):
    specs = list(repository.glob("examples/*.toml"))
    for path in specs:
        validator().validate(tomllib.loads(path.read_text()))
    validator().validate({"extends": "a.toml", "tokenizer": {"from": "runs/a"}})
    validator().validate(lmloom.check(tiny())["spec"] | {"data": {}})


def test_it_has_an_outside_part():
    project()
    spec = {"projection": {"type": "series", "gain": 2}}
    assert jsonschema.Draft7Validator(lmloom.schema()).is_valid(spec)
