import collections
import gzip
import hashlib
import json
import os
import random
import textwrap
import time
import warnings
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom._data import overlap as overlap_module
from lmloom._data.audit import overlap, warn_of_misleading
from lmloom._data.corpus import find_split, find_splits, tokens_of
from lmloom._data.scan import Scans
from lmloom._data.splits import SPLITS
from lmloom._runtime.console import Console
from support import tiny, train
from tasks import task

pytestmark = pytest.mark.filterwarnings("error")

Text, Table, Pairs = (lmloom.get("data", name) for name in ("text", "table", "pairs"))
STRATEGIES = ["end", "each", "shuffled"]


def prose(lines, seed=0, words=8, letters="abcdefghijklmnopqrstuvwxyz"):
    """Lines that never repeat."""
    draw = random.Random(seed).choices
    return "".join(
        " ".join("".join(draw(letters, k=5)) for _ in range(words)) + "\n" for _ in range(lines)
    )


def table(labels, seed=0):
    rows = zip(prose(len(labels), seed, words=3).splitlines(), labels, strict=True)
    return "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    return name


def audit(data):
    """The splits, and the warnings about them."""
    splits = find_splits(data, Scans(sketched=True))
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_misleading(splits)
    return splits, [str(each.message) for each in caught]


def text_of(split):
    return "".join(piece.text for piece in split.chunks())


def share(data, name="validation"):
    splits, messages = audit(data)
    found = overlap(splits["train"], splits[name])
    assert any(f"{name} overlaps" in m and f"{found:.0%}" in m for m in messages) == (found > 0.05)
    return found


COPIES = {
    "at an offset": lambda text: text[1234:9001],
    "wrapped anew": lambda text: textwrap.fill(text[77:9000], 31).replace("\n", "\r\n"),
    "one line": lambda text: text[500:9000].replace("\n", " "),
    "shuffled": lambda text: "".join(random.Random(1).sample(text.splitlines(True), 150)),
}


@pytest.mark.parametrize("name", SPLITS[1:])
@pytest.mark.parametrize("documents", ["file", "line"])
@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_is_found_in_any_layout(copy, documents, name):
    text = prose(3000)
    files = {"validation": 0, name: write("other.txt.gz", COPIES[copy](text))}
    assert share(Text(train=write("a.txt", text), documents=documents, **files), name) > 0.95


def test_a_copy_is_found_in_text_without_spaces():
    text = "".join(prose(500, letters="天地玄黃宇宙洪荒日月盈昃").split())
    assert share(Text(train={"text": text}, validation=write("v.txt", text[333:2000]))) == 1


@pytest.mark.parametrize("copied", [0, 20, 300])
def test_the_share_survives_sampling(copied, monkeypatch):
    monkeypatch.setattr(overlap_module, "MOST_SHINGLES", 20_000)
    monkeypatch.setattr(overlap_module, "MOST_LINES", 4000)
    held_out = write("v.txt", prose(copied) + prose(1000 - copied, seed=1))
    data = Text(train={"text": prose(8000)}, validation=held_out)
    assert share(data) == pytest.approx(copied / 1000, abs=0.05)
    sketch = audit(data)[0]["train"].whole.sketch
    assert 5000 < len(sketch.shingles.within([(0, sketch.size)], 2**16)) <= 20_000


def test_a_copied_file_puts_training_text_in_the_cut():
    for name, seed in {"a": 0, "b": 1, "copy of a": 0}.items():
        write(f"corpus/{name}.txt", prose(300, seed))
    assert share(Text(train="corpus")) == 1
    os.remove("corpus/copy of a.txt")
    assert share(Text(train="corpus")) == 0


def test_names_and_headings_are_no_overlap():
    speeches = prose(600, words=3).splitlines()
    play = "".join(f"== The scene is a room in the palace ==\nHAMLET:\n{s}\n\n" for s in speeches)
    assert share(Text(train={"text": play})) < 0.02


def test_rows_overlap_only_as_a_whole():
    def rows(name, *pairs):
        lines = (json.dumps({"a": a, "b": b, "label": "x"}) + "\n" for a, b in pairs)
        return write(name, "".join(lines))

    trained = rows("t.jsonl", ("a dog runs", "it moves"), ("a cat", "it sits"))
    held_out = rows("v.jsonl", ("a dog runs", "it is a pet"), ("a  cat", "it sits"))
    data = Table(train=trained, validation=held_out, text=("a", "b"))
    assert share(data) == 10 / (16 + 10)


@pytest.mark.parametrize("reader", ["table", "conll", "pairs"])
def test_each_reader_of_examples_finds_a_copy_once(reader):
    spec = task(reader)
    write("valid.txt", Path("train.txt").read_text())
    with pytest.warns(UserWarning, match="data.validation overlaps .* 100%") as caught:
        lmloom.check(spec)
    assert len(caught) == 1


@pytest.mark.parametrize("more", [prose(5, 1, words=3), table("xxxxx", seed=1)])
def test_unlabelled_text_is_training_text(more):
    files = {"train": write("t.csv", table("xy")), "validation": write("v.csv", table("xy" * 5, 1))}
    assert share(Table(**files, unlabelled=write("more.txt", more))) == 0.5


@pytest.mark.parametrize("cut", [{"validation": 0.2}, {"validation": 0, "test": 0.2}])
@pytest.mark.parametrize("labels", ["ab" * 50, "abcdefghij" * 10, "a" * 6 + "b" * 94])
def test_a_sorted_table_is_pointed_out_and_can_be_stratified(labels, cut):
    data = Table(train=write("t.csv", table(sorted(labels))), **cut)
    [message] = audit(data)[1]
    assert "sorted by label" in message
    splits, messages = audit(attrs.evolve(data, held_out_from="shuffled"))
    held_out = [e.targets[0] for e in [*splits.values()][1].examples()]
    assert collections.Counter(held_out) == {k: round(labels.count(k) / 5) for k in labels}
    assert not messages
    write("t.csv", table(random.Random(0).sample(labels, 100)))
    assert not audit(data)[1]


def test_a_shuffle_leaves_training_a_row_of_each_label():
    data = Table(train={"text": table("abcddddddd")}, validation=0.5, held_out_from="shuffled")
    assert [e.targets for e in find_split(data, "validation").examples()] == [("d",)] * 5


class Eager(lmloom.Data):
    def read(self, sources):
        return iter([line for s in sources for line in "".join(s.blocks()).splitlines(True)])


@pytest.mark.parametrize("reader", [Text, Eager])
def test_a_fraction_can_be_cut_from_each_file(reader):
    texts = prose(100), prose(200, seed=1)
    data = reader(train=[write("a.txt", texts[0]), write("b.gz", texts[1])], held_out_from="each")
    splits, messages = audit(data)
    assert text_of(splits["validation"]) == texts[0][-480:] + texts[1][-960:]
    assert not messages


def test_aligned_files_are_one_corpus():
    names = ["a.de", "a.en", "b.de", "b.en"]
    files = [write(name, prose(20, seed)) for seed, name in enumerate(names)]
    assert not audit(Pairs(train=files[:2]))[1]
    [message] = audit(Pairs(train=files))[1]
    assert "a.de, which is 50%" in message
    for count in (2, 4):
        split = find_split(Pairs(train=files[:count], held_out_from="each"), "validation")
        assert [e.lines[0] for e in split.examples()] == [19, 20] * (count // 2)


@pytest.mark.parametrize(
    ("files", "named", "missed"),
    [
        (["c/news", "c/plays"], ["c/news", "c/plays"], "news"),
        (["c/news", "c/plays"], "c", "news"),
        ([f"c/{kind}/{n}" for kind in ("news", "plays") for n in "abcd"], "c", "news"),
        ([f"c/shard-{n}" for n in range(3)], "c", None),
        ([f"c/{title}" for title in "abcdefgh"], "c", None),
        ([f"c/{title}" for title in "abcdefgh"], [f"c/{title}" for title in "abcdefgh"], None),
    ],
)
def test_a_corpus_that_is_not_validated_on_is_pointed_out(files, named, missed):
    for seed, name in enumerate(files):
        write(name, prose(50, seed))
    messages = audit(Text(train=named, test=0.1))[1]
    assert [f"{missed}, which is 50%" in each for each in messages] == [True] * bool(missed)


@given(
    st.lists(st.integers(40, 90), min_size=1, max_size=3),
    st.sampled_from(STRATEGIES),
    st.sampled_from(["file", "line", "table"]),
    st.sampled_from([0.15, 0.3]),
    st.sampled_from([0, 0.25]),
)
def test_the_splits_partition_the_data(lengths, strategy, kind, validation, test):
    files = [[chr(0x4E00 + 100 * file + n) for n in range(k)] for file, k in enumerate(lengths)]
    options = {"validation": validation, "test": test, "held_out_from": strategy}
    if kind == "table":
        texts = ["text,label\n" + "".join(f"{c},{ord(c) % 3}\n" for c in each) for each in files]
        data = Table(train={"text": texts}, **options)
    else:
        texts = [("\n" * (kind == "line")).join(each) for each in files]
        data = Text(train={"text": texts}, documents=kind, **options)
    splits = [split for name in SPLITS if (split := find_split(data, name))]
    parts = [text_of(split) for split in splits]
    assert sorted("".join(parts)) == [character for each in files for character in each]
    assert len(parts[1]) / sum(lengths) == pytest.approx(validation, abs=0.06)
    if kind == "table":
        assert ["".join(e.texts[0] for e in split.examples()) for split in splits] == parts


@pytest.mark.parametrize(("strategy", "other_strategy"), [STRATEGIES[1:], STRATEGIES[:0:-1]])
def test_a_run_keeps_its_cut_whatever_its_seed(strategy, other_strategy):
    files = [write("a.txt", prose(50)), write("b.txt", prose(50, seed=1))]
    spec = tiny(data={"train": files, "held_out_from": strategy})
    trained = train(spec, "run").summary["validation"]
    loaded, other = lmloom.load("run"), lmloom.build(spec | {"seed": 5})
    assert loaded.evaluate()["loss"] == pytest.approx(trained["loss"])
    assert [*loaded.passages()] == [*other.passages()]
    train(spec, "run", resume=True, overrides={"train.steps": 8})
    with pytest.raises(lmloom.LmloomError, match="the validation data is not the same"):
        train(spec, "run", resume=True, overrides={"data.held_out_from": other_strategy})


EDITS = {
    "same length": lambda text: text.replace("a", "b", 1),
    "longer": lambda text: text + "more",
    "emptied": lambda text: "",
    "line end moved": lambda text: text[:46] + text[47] + text[46] + text[48:],
}


@pytest.mark.parametrize("documents", ["file", "line"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_corpus_is_refused_and_not_cached(edit, documents, monkeypatch):
    monkeypatch.setenv("LMLOOM_CACHE", "cache")
    split = find_split(Text(train=write("a.txt", prose(99)), documents=documents), "train")
    write("a.txt", EDITS[edit](prose(99)))
    with pytest.raises(lmloom.LmloomError, match=r"a\.txt changed while"):
        tokens_of(split, lmloom.get("tokenizer", "byte")(), Console(False))
    assert not list(Path("cache/tokens").glob("*.json"))
    write("a.txt", prose(99))
    assert text_of(split)


def test_an_edit_before_the_tokenizer_is_fitted_is_refused():
    class Edited(Text):
        def read(self, sources):
            yield from super().read(sources)
            write("a.txt", prose(50, seed=1))

    spec = tiny(tokenizer={"type": "bpe", "vocab_size": 300})
    with pytest.raises(lmloom.LmloomError, match="changed while"):
        lmloom.build(spec | {"data": Edited(train=write("a.txt", prose(50)))})


def test_the_default_cut_keeps_the_fingerprint_that_stored_runs_have():
    digest = hashlib.sha256(b"0123456789" + b"10,1;").hexdigest()
    splits = find_splits(Text(train={"text": "0123456789"}, test=0.2)).values()
    assert [s.fingerprint for s in splits] == [f"{digest}[{e}]" for e in ("0:7", "7:8", "8:10")]


@pytest.mark.parametrize("command", [train, lmloom.check])
def test_a_table_is_parsed_once(command, monkeypatch):
    parsed, examples = [], Table.examples
    monkeypatch.setattr(Table, "examples", lambda *given: parsed.append(1) or examples(*given))
    spec = task("table", data={"validation": 0.2, "test": 0.1}, train={"steps": 2})
    write("train.txt", table("ab" * 30))
    command(spec)
    assert len(parsed) == 1


@pytest.mark.parametrize("held_out", [*STRATEGIES, "file"])
@pytest.mark.parametrize("documents", ["file", "line"])
def test_the_halves_of_the_validation_text_are_alike_and_make_up_the_whole(held_out, documents):
    Path("train.txt").write_text(prose(1500))
    Path("held.txt").write_text(prose(150, seed=1))
    cut = {"validation": "held.txt"} if held_out == "file" else {"held_out_from": held_out}
    splits = [
        find_splits(Text(train="train.txt", documents=documents, validation_half=half, **cut))
        for half in (None, 1, 2)
    ]
    whole, one, other = ("".join(c.text for c in each["validation"].chunks()) for each in splits)
    assert sorted(one + other) == sorted(whole)
    assert len(one) == pytest.approx(len(other), rel=0.15)
    assert whole.index(other[:20]) < len(whole) / 4 < whole.index(one[-20:])
    assert len({each["validation"].fingerprint for each in splits}) == 3
    assert len({each["train"].fingerprint for each in splits}) == 1
    warn_of_misleading(splits[1])


def test_a_corpus_is_scanned_once_until_it_changes(monkeypatch):
    monkeypatch.setattr("lmloom._data.memos._COARSEST_CLOCK", 0.02)
    monkeypatch.setattr("lmloom._data.memos.SMALL", 0)
    reads, read = [], Text.read
    monkeypatch.setattr(Text, "read", lambda *given: reads.append(1) or read(*given))

    def digest(**options):
        data = Text(train="input.txt", **options)
        return Scans().of(data, data.train).digest

    (path := Path("input.txt")).write_text("one\ntwo")
    time.sleep(0.05)
    assert (first := digest()) == digest(validation=0.5)
    assert len(reads) == 1
    assert digest(documents="line") != first
    before = path.stat()
    path.write_text("one\ntoo")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.05)
    assert digest() != first
