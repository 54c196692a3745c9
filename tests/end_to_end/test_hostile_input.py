"""Whatever a parser is given, it answers or raises `LmloomError`, soon and in little memory."""

import contextlib
import functools
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lmloom
from lmloom.cli import parse_overrides
from lmloom_scoring.rescoring import rescore
from support import rediscover, sentences, tiny, train

fuzz = settings(
    max_examples=int(os.environ.get("LMLOOM_FUZZ", 40)),
    suppress_health_check=list(HealthCheck),
)

SAMPLES = {
    "text": b"one line\n\nand another\n",
    "table": b'text,label\n"so, good",yes\nbad,no\n',
    "pairs": b"source\ttarget\nein Hund\ta dog\n",
    "conll": b"# first\nAda B-PER\nran O\n\nTo O\nRome B-LOC\n",
    "preferences": b'{"prompt": "a", "chosen": "b", "rejected": "c"}\n',
    "array": b'[{"text": "a, b", "label": 1},\n {"text": "c", "label": 0}]',
    "nbest": b'{"id": "1", "ref": "a b", "hyps": [{"text": "a", "score": -1}]}\n',
    "registry": b'[plugins.a]\nversion = ">=1"\nenabled = false\n[prefer]\n"encoder.b" = "a"\n',
    "spec": b'seed = 1\ntokenizer = "byte"\n[data]\ntrain = "input.txt"\n[encoder]\nwidth = 8\n',
}
SYNTAX = [
    *map(str.encode, ",;\t\n\r \"'[]{}:=.#-\0é1"),
    b"\xff",
    b"null",
    b"1e999",
    b'""',
    b"9" * 400,
]


@st.composite
def mutations(draw, content):
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(content)))
        new = b"".join(draw(st.lists(st.sampled_from(SYNTAX), max_size=3)))
        content = content[:start] + new + content[start + draw(st.integers(0, 6)) :]
    return content


@functools.cache
def scorer():
    return lmloom.build({"tokenizer": "byte", "encoder": {"type": "rnn", "width": 4}})


def read(kind, path):
    if kind == "nbest":
        return rescore(scorer(), path)
    if kind == "spec":
        return lmloom.check(path)
    if kind == "registry":
        shutil.copy(path, "registry.toml")
        rediscover()
        return lmloom.list_plugins()
    reader = lmloom.get("data", kind.replace("array", "table"))(train=path)
    return ["".join(document) for document in reader.read(reader.train.sources())]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_mangled_file_is_read_or_refused(kind):
    Path("input.txt").write_text(sentences(5))
    (path := Path("a [é] file")).write_bytes(SAMPLES[kind])
    assert read(kind, path)

    @fuzz
    @given(mutations(SAMPLES[kind]))
    def check(content):
        path.write_bytes(content)
        with contextlib.suppress(lmloom.LmloomError):
            read(kind, path)

    check()


KEYS = "seed preset extends data data.train data.validation data.type data.encoding tokenizer "
KEYS += "tokenizer.from model model.from model.context model.freeze encoder encoder.width "
KEYS += "encoder.heads encoder.attention head head.type head.labels objective task regularizer "
KEYS += "regularizer[0] optimizer schedule train train.steps train.epochs train.batch_size callback"
VALUES = '0 -1 1.5 inf nan true "" a [] [1] [[]] {} {type=1} {type="a"} {a={}} 2000-01-01 "\\u0000"'
VALUES += " 99999999999999999999999 ~a . mlm dpo table labels"


@pytest.mark.filterwarnings("ignore::UserWarning")
@fuzz
@given(st.lists(st.tuples(*(st.sampled_from(s.split()) for s in (KEYS, VALUES))), max_size=2))
def test_any_value_at_any_key_is_taken_or_refused(pairs):
    with contextlib.suppress(lmloom.LmloomError):
        found = lmloom.check(tiny(), overrides=parse_overrides(map("=".join, pairs)))
        assert found["parameters"] > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# " + "a" * 2**22, "longer than 4,194,304"),
        ("a" + ".a" * 10**6 + " = 1", "nested more than 32"),
        ("a = " + "[" * 10**5 + "]" * 10**5, "nested more than 32"),
        ("a = " + "{a = " * 40 + "1" + "}" * 40, "nested more than 32"),
        ('extends = "model.toml"', "extending itself"),
    ],
    ids=["long", "dotted", "lists", "tables", "cycle"],
)
def test_a_spec_past_the_limits_is_refused(text, message):
    Path("model.toml").write_text(text)
    with pytest.raises(lmloom.LmloomError, match=message):
        lmloom.check("model.toml")


CAPPED = """
import json, resource, sys, lmloom, psutil
lmloom.check(small := json.loads(sys.argv[1]))
cap = psutil.Process().memory_info().vms + 2**31
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
before = psutil.Process().memory_info().rss
for overrides in json.loads(sys.argv[2]):
    try:
        lmloom.train(small, overrides=overrides, progress=False)
    except lmloom.LmloomError as error:
        print(*str(error).split())
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
@pytest.mark.slow
def test_what_cannot_fit_is_refused_under_a_cap_on_memory():
    Path("long.gz").write_bytes(gzip.compress(b"a" * 2**24) * 256)  # a line of 4 GB
    cases = [
        ({"encoder.width": 10**6}, "does not fit in memory"),
        ({"encoder.layers": 10**9, "encoder.width": 512}, "does not fit in memory"),
        ({"data.train": "long.gz", "data.documents": "line"}, "a line of over 67,108,864"),
        ({"train.batch_size": 10**10}, "a step takes up to 1,048,576 rows"),
    ]
    arguments = [json.dumps(tiny()), json.dumps([overrides for overrides, _ in cases])]
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True, timeout=120
    )
    *messages, growth = result.stdout.splitlines()
    assert [m for m, (_, part) in zip(messages, cases, strict=True) if part not in m] == []
    assert int(growth) < 500e6


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("manifest.json", b'"masked": false', b'"masked": true'),
        ("spec.toml", b"heads = 2", b"heads = 4"),
        ("tokenizer.json", b"abcd", b"bacd"),
        (
            "latest.safetensors",
            b'\\"progress\\", {\\"tuple\\": [6',
            b'\\"progress\\", {\\"tuple\\": [5',
        ),
    ],
)
def test_an_edited_file_of_a_run_is_named(name, old, new):
    train(spec := tiny(tokenizer="char"), "run")
    content = Path("run", name).read_bytes()
    assert old in content
    Path("run", name).write_bytes(content.replace(old, new))
    with pytest.raises(lmloom.LmloomError, match=f"{name} is damaged"):
        train(spec, "run", resume=True)


def test_a_run_reads_no_file_outside_itself():
    train(tiny(), "run")
    shutil.move("run/metrics.jsonl", "private")
    Path("run/metrics.jsonl").symlink_to("../private")
    with pytest.raises(lmloom.LmloomError, match="a link out of the run"):
        lmloom.load("run")


def test_opening_a_run_touches_nothing_else():
    """Not its data, the model that it started from, its teacher, or any code beside it."""
    train(tiny(), "base")
    Path("input.txt").write_text(sentences(50))
    spec = {"data": {"train": "input.txt"}, "model": {"from": "base"}, "train": {"steps": 1}}
    train(spec | {"objective": {"type": "kl", "teacher": "base"}}, "run")
    Path("run/registry.toml").write_text('[plugins.a]\nmodule = "a.py"')
    Path("run/a.py").write_text("raise SystemExit")
    seen, here, watching = [], Path.cwd(), True

    def watch(event, arguments):
        if watching and event.startswith("socket."):
            seen.append(event)
        if watching and event == "open" and isinstance(arguments[0], str | Path):
            seen.extend([p for p in [Path(arguments[0]).absolute()] if p.is_relative_to(here)])

    sys.addaudithook(watch)
    try:
        lmloom.load("run").score("a")
    finally:
        watching = False
    names = ("manifest.json", "spec.toml", "tokenizer.json", "metrics.jsonl")
    assert set(seen) == {here / "run" / name for name in names}
