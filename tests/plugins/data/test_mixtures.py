"""Sources that are mixed by weight, and ids that come ready made."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom_data.mixture import drawn, row_rates
from support import (
    ENCODERS,
    assert_same_checkpoints,
    assert_same_weights,
    interrupt,
    new_bpe,
    sentences,
    slow,
    tiny,
    train,
)
from unique import corpus_of


def mixture(letters=3, digits=1, **options):
    """Long lines of letters, and short records of digits."""
    if not Path("letters.txt").exists():
        Path("letters.txt").write_text("abcdefghijklmn\n" * 200)
        Path("digits.jsonl").write_text("".join(f'{{"body": "{n}"}}\n' for n in range(100, 600)))
    sources = [
        {"name": "letters", "train": "letters.txt", "documents": "line", "weight": letters},
        {"name": "digits", "train": "d*.jsonl", "field": "body", "weight": digits},
    ]
    return tiny(data={"type": "mixture", "sources": sources, **options})


def prepared(spec):
    resolved = lmloom.build(spec).spec
    return corpus_of(resolved.data).training_set(resolved)


@pytest.mark.parametrize("options", [{}, {"stream": False}, {"pack": True}])
def test_weights_are_shares_of_the_targets(options):
    data = prepared(mixture(**options))
    order, counts = data.batches(4, 100), collections.Counter()
    for batch in map(order, range(100)):
        assert len(batch.ids) == 4
        for targets, scored in zip(batch.targets, batch.scored_mask, strict=True):
            counts[any(chr(each).isdigit() for each in targets[scored])] += int(scored.sum())
    assert counts[True] / counts.total() == pytest.approx(1 / 4, abs=0.01)
    assert data.batches(4, 100)(57).ids.equal(order(57).ids)


def test_a_source_is_used_up_before_it_repeats_and_the_plan_counts_the_passes():
    spec = mixture(1, 4, stream=False, validation=0)
    plan = lmloom.check(spec, overrides={"train.steps": 400})["sources"]
    # Rows of 15 and of 4 targets, at 1 to 4, come 1 to 15. So 1,600 rows are 100 and 1,500.
    assert plan == {
        "letters": {"share": 0.2, "tokens": 3000, "epochs": 0.5},
        "digits": {"share": 0.8, "tokens": 2000, "epochs": 3},
    }
    data = prepared(spec)
    batches = map(data.batches(4, 400), range(400))
    rows = collections.Counter(bytes(row[:3].tolist()) for b in batches for row in b.targets)
    assert rows.pop(b"abc") == 100
    assert (len(rows), set(rows.values())) == (500, {3})


@given(
    st.lists(st.sampled_from([0, 0.1, 1, 2.5, 700]), min_size=1, max_size=6).filter(any),
    st.integers(0, 10**12),
)
def test_each_row_comes_from_one_source_and_the_counts_stay_near_the_shares(weights, rows):
    stream = type("Stream", (), {"stream": True, "context": 8})
    shares = {str(number): weight / sum(weights) for number, weight in enumerate(weights)}
    rates = row_rates(dict.fromkeys(shares, stream), shares)
    before, after = drawn(rates, rows), drawn(rates, rows + 1)
    assert sorted(after[name] - before[name] for name in shares) == [0] * len(weights[1:]) + [1]
    assert all(abs(before[name] - rows * shares[name]) <= len(weights) / 2 for name in shares)


def test_each_source_has_the_figures_that_it_has_alone(cli):
    model = train(mixture(test=0.1, held_out_from="end"), "run")
    figures, by_source = model.summary["validation"], model.summary["validation"]["by_source"]
    assert lmloom.load("run").evaluate() == figures
    assert figures["tokens"] == sum(each["tokens"] for each in by_source.values())
    nats = sum(each["tokens"] * each["loss"] for each in by_source.values())
    assert figures["loss"] == pytest.approx(nats / figures["tokens"])
    Path("held.jsonl").write_text("".join(f'{{"body": "{n}"}}\n' for n in range(500, 550)))
    assert model.evaluate("held.jsonl") == pytest.approx(by_source["digits"])
    assert [*cli("eval", "run", "--split=test", "--json")[0]["by_source"]] == ["letters", "digits"]
    assert "digits" in cli("eval", "run")
    assert model.evaluate({"text": "abc"})["tokens"] == 4


def test_another_weight_tokenises_nothing_and_keeps_the_vocabulary(monkeypatch, cli):
    train(mixture() | {"tokenizer": new_bpe()}, "a")
    monkeypatch.setattr("lmloom_data.cache._stored", lambda *_: pytest.fail("it tokenised"))
    train(mixture() | {"tokenizer": new_bpe()}, "b", overrides={"data.sources[1].weight": 0})
    one, other = map(lmloom.read_run, "ab")
    assert Path("a/tokenizer.json").read_text() == Path("b/tokenizer.json").read_text()
    assert one["data"] == other["data"]
    assert one["experiment"] != other["experiment"]
    assert "weight" in cli("compare", "a", "b")


@pytest.mark.parametrize("encoder", [slow("transformer"), "lstm"])
def test_a_mixture_resumes_exactly_after_its_files_have_moved(encoder):
    spec = mixture() | {"encoder": ENCODERS[encoder]}
    train(spec, "unbroken")
    interrupt(spec, "broken", at=3)
    with pytest.raises(lmloom.LmloomError, match=r"sources\[0\].weight was 3.0 and is now 2.0"):
        train({}, "broken", overrides={"data.sources[0].weight": 2}, resume=True)
    Path("letters.txt").rename("moved.txt")
    train({}, "broken", overrides={"data.sources[0].train": "moved.txt"}, resume=True)
    assert_same_checkpoints("unbroken", "broken")


def test_a_spec_file_finds_its_sources_beside_it_and_they_may_hold_out_their_own(cli):
    Path("project").mkdir()
    for name, seed in (("a", 1), ("b", 2), ("held", 3)):
        Path(f"project/{name}.txt").write_text(sentences(300, seed))
    Path("project/mix.toml").write_text(
        '[data]\ntype = "mixture"\nsources = [\n'
        '{ name = "a", train = "a.txt", validation = 0, weight = 3 },\n'
        '{ name = "b", train = "b.txt", validation = "held.txt" },\n]\n'
        '[tokenizer]\ntype = "byte"\n[train]\nsteps = 2'
    )
    assert "# Source a: 75.0% of the tokens" in cli("check", "project/mix.toml")
    figures = cli("train", "project/mix.toml", "--out=run", "--json")[0]["validation"]
    assert [*figures["by_source"]] == ["b"]
    assert figures["bytes"] == len(sentences(300, 3))


def test_files_for_the_whole_mixture_are_its_validation_data():
    Path("held.txt").write_text("one\ntwo\n")
    figures = train(mixture(validation="held.txt")).summary["validation"]
    assert (figures["tokens"], "by_source" in figures) == (8, False)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.sources[1].name", "letters", 'two sources are named "letters"'),
        ("data.sources[1].weight", -1, r"sources\[1\].weight.*at least 0"),
        ("data.sources[1].feild", "x", r'sources\[1\].feild.*unknown key.*"field"'),
        ("data.sources[1].field", "text", r"digits.jsonl, line 1"),
        ("data.sources[1].stream", False, "for the whole mixture"),
        ("data.sources[0].train", "none.txt", "no file found"),
        ("data.sources", [], "a source with a weight"),
        ("data.sources", [{"train": "letters.txt"}], "name.*missing"),
        ("data.sources", [{"name": "a", "type": "table", "train": "x"}], "cannot be mixed"),
        ("optimizer.type", "gd", "cannot weigh"),
    ],
)
def test_a_wrong_mixture_is_refused(key, value, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        lmloom.check(mixture(), overrides={key: value})


LINES = sentences(300).splitlines()
IDS = np.array([symbol for line in LINES for symbol in (*line.encode(), 256)])


def llm_c(ids, magic=20240520, dtype="<u2"):
    return np.array([magic, 1, len(ids)] + [0] * 253, "<i4").tobytes() + ids.astype(dtype).tobytes()


WRITERS = {
    "nanogpt.bin": lambda path, ids: ids.astype("<u2").tofile(path),
    "llm-c.bin": lambda path, ids: Path(path).write_bytes(llm_c(ids)),
    "wide-llm-c.bin": lambda path, ids: Path(path).write_bytes(llm_c(ids, 20240801, "<u4")),
    "array.npy": lambda path, ids: np.save(path, ids.astype(">i4")),
}


@pytest.mark.parametrize("options", [{}, slow({"stream": False}), slow({"pack": True})])
@pytest.mark.parametrize("name", WRITERS)
def test_ids_train_as_the_text_that_they_spell(name, options):
    for number, part in enumerate(np.array_split(IDS, 3)):
        WRITERS[name](f"train{number}-{name}", part)
    WRITERS[name](f"held-{name}", IDS[: len("".join(LINES[:9])) + 9])
    held = {"text": "\n".join(LINES[:9])}
    text = train(tiny(sentences(300), data={"documents": "line", "validation": held} | options))
    data = {"type": "tokens", "train": "train*", "validation": f"held-{name}"} | options
    ids = train(tiny(data=data), "run")
    assert_same_weights(ids, text)
    assert ids.summary == text.summary
    opened = lmloom.load("run")
    assert opened.evaluate() == opened.evaluate(f"held-{name}") == text.summary["validation"]
    assert opened.evaluate({"text": "abc"})["tokens"] == 4
    assert list(opened.passages()) == LINES[:9]


def test_a_fraction_of_the_ids_is_held_out_and_they_mix_with_text():
    np.save("rows.npy", IDS[:4000].reshape(40, 100))
    alone = train(tiny(data={"type": "tokens", "train": "rows.npy", "validation": 0.25}))
    assert alone.summary["validation"]["tokens"] == 1000
    spec = mixture()
    spec["data"]["sources"].append({"name": "ids", "type": "tokens", "train": "rows.npy"})
    assert train(spec).summary["validation"]["by_source"]["ids"]["tokens"] == 400


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.insert(IDS, 70, 300).astype("<u2").tobytes(), "a.bin, token 71: the id 300"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], "a.bin is damaged"),
        ("a.bin", IDS.astype("<u4").tobytes(), "every other id is 0. See data.dtype"),
        ("a.bin", llm_c(IDS)[:-10], "a.bin is damaged"),
        ("a.bin", b"", "a.bin is damaged"),
        ("a.bin", b"PK\x03\x04" + bytes(100), "a zip archive"),
        ("a.npy", b"no array", "cannot read .*a.npy"),
        ("a.npy", IDS / 2, "it holds float64"),
        ("a.npy", -IDS, "a.npy, token 1: the id -116"),
        ("a.npy", IDS.astype(object), "cannot read .*a.npy"),
        ("a.txt", b"text", "not a file of ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_of_ids_is_named(name, content, message):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(lmloom.LmloomError, match=message):
        train(tiny(data={"type": "tokens", "train": name}))


def test_ids_need_their_tokenizer_and_their_reader_and_must_stay_the_same():
    IDS.astype("<u2").tofile("a.bin")
    data = {"type": "tokens", "train": "a.bin"}
    with pytest.raises(lmloom.LmloomError, match="name the tokenizer"):
        lmloom.check({"data": data})
    with pytest.raises(lmloom.LmloomError, match=r'set data.type = "tokens"'):
        lmloom.check({"data": {"train": "a.bin"}})
    train(tiny(data=data), "run")
    IDS[::-1].astype("<u2").tofile("a.bin")
    with pytest.raises(lmloom.LmloomError, match="the train data is not the same"):
        train({}, "run", resume=True)
    assert json.loads(Path("run/manifest.json").read_text())["finished"]
