import collections
import hashlib
import itertools
import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom_data.splits import SPLITS
from support import tiny, train
from tasks import task
from unique import find_split, find_splits, prose, table, text_of, tokens_of, write

pytestmark = pytest.mark.filterwarnings("error")

Text, Table, Pairs = (lmloom.get("data", name) for name in ("text", "table", "pairs"))
STRATEGIES = ["auto", "end", "each", "shuffled"]


def held_out(data, name="validation"):
    return text_of(find_splits(data)[name])


@pytest.mark.parametrize("strategy", ["auto", "shuffled"])
@pytest.mark.parametrize("cut", [{"validation": 0.2}, {"validation": 0, "test": 0.2}])
@pytest.mark.parametrize("labels", ["ab" * 50, "abcdefghij" * 10, "a" * 6 + "b" * 94])
def test_a_sorted_table_is_stratified(labels, cut, strategy):
    options = {} if strategy == "auto" else {"held_out_from": strategy}
    splits = find_splits(Table(train=write("t.csv", table(sorted(labels))), **cut, **options))
    found = [e.targets[0] for e in [*splits.values()][1].examples()]
    assert collections.Counter(found) == {k: round(labels.count(k) / 5) for k in labels}


def test_sorted_scores_are_held_out_from_their_whole_range():
    data = Table(train={"text": table([str(n) for n in range(200)])})
    scores = [int(e.targets[0]) for e in find_split(data, "validation").examples()]
    assert (len(scores), {score // 20 for score in scores}) == (20, set(range(10)))


@pytest.mark.parametrize("documents", ["file", "line"])
def test_a_sorted_list_is_held_out_from_throughout_in_whole_lines(documents):
    words = sorted(prose(2000, words=1).split())
    text = held_out(Text(train={"text": "\n".join(words) + "\n"}, documents=documents))
    found = re.findall(r"\w{5}", text)
    assert (len(found), set(found) - set(words)) == (200, set())
    assert len({word[0] for word in found}) > 15


@pytest.mark.parametrize("sizes", [(400, 400), (2000, 20), (10, 10), (12,) * 100])
def test_each_corpus_and_each_period_has_its_share(sizes):
    for n, lines in enumerate(sizes):
        alphabet = ["abcdefgh", "ABCDEFGH"][2 * n // len(sizes)]
        write(f"corpus/{2000 + n}.txt", prose(lines, n, letters=alphabet))
    text, half = held_out(Text(train="corpus")), len(sizes) // 2
    for is_own, lines in ((str.islower, sizes[:half]), (str.isupper, sizes[half:])):
        assert sum(map(is_own, text)) == pytest.approx(4 * sum(lines), rel=0.1)


@pytest.mark.parametrize("documents", ["file", "paragraph"])
def test_a_book_is_not_validated_on_its_licence(documents):
    header, story, licence = prose(30, 1).upper(), prose(600), prose(150, 2).upper()
    marker = "*** {} OF THE PROJECT GUTENBERG EBOOK ALICE ***\n".format
    book = (header + marker("START") + story + marker("END") + licence).replace("\n", "\n\n")
    splits = find_splits(Text(train={"text": book}, documents=documents))
    assert text_of(splits["validation"]).islower()
    assert sum(map(str.isupper, text_of(splits["train"]))) == sum(map(str.isupper, book))


def test_cuts_add_no_ends_of_documents():
    for split in find_splits(Text(train={"text": prose(500)}, test=0.1)).values():
        assert sum(chunk.last for chunk in split.chunks()) == 1


def test_ids_are_held_out_from_throughout():
    np.arange(1, 20_001, dtype=np.uint16).tofile("ids.bin")
    splits = find_splits(lmloom.get("data", "tokens")(train="ids.bin"))
    train, validation = ({n for span in s.spans for n in range(*span)} for s in splits.values())
    assert (len(train), len(validation), train & validation) == (18_000, 2000, set())
    assert {n // 2000 for n in validation} == set(range(10))


def records(rows):
    return write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def sides(data, key):
    return [[key(example) for example in split.examples()] for split in find_splits(data).values()]


def test_pairs_with_one_prompt_stay_together():
    prompts, answers = prose(40, words=1).split() * 4, prose(160, 1).splitlines()
    rows = [{"source": p, "target": a} for p, a in zip(prompts, answers, strict=True)]
    train, validation = sides(Pairs(train=records(rows)), lambda example: example.texts)
    assert (len(train), len(validation), set(train) & set(validation)) == (144, 16, set())


def test_an_instruction_that_all_pairs_have_does_not_bind_them():
    rows = [{"source": "Write one line of any poem.", "target": a} for a in prose(50).splitlines()]
    assert [*map(len, sides(Pairs(train=records(rows)), id))] == [45, 5]


def test_a_conversation_stays_with_its_sequels():
    rows = []
    for turns in (4, 6, 8):
        for seed in range(30):
            said = ["Hi", "Hello", *prose(6, seed).splitlines()][:turns]
            roles = itertools.cycle(["user", "assistant"])
            rows += [{"messages": [{"role": next(roles), "content": text} for text in said]}]
    data = lmloom.get("data", "chat")(train=records(rows))
    train, validation = sides(data, lambda example: example.messages[2]["content"])
    assert (len(train), len(validation), set(train) & set(validation)) == (81, 9, set())


def test_text_that_is_spread_through_the_files_is_not_read_for_itself():
    reads = collections.Counter()

    class Counted(lmloom.Data):
        independent_files = True

        def read(self, sources):
            for source in sources:
                reads[source.name] += 1
                yield source.blocks()

    data = Counted(train=[write(f"{n}.txt", prose(100, n) + prose(50, 9)) for n in range(4)])
    model = train(tiny() | {"data": data})
    assert [*reads.values()] == [2] * 4  # for the fingerprint, and to tokenise
    assert model.summary["validation"]["bytes"] == len("".join(model.passages()))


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
    assert held_out(data) == texts[0][-480:] + texts[1][-960:]


def test_aligned_files_are_one_corpus():
    names = ["a.de", "a.en", "b.de", "b.en"]
    files = [write(name, prose(20, seed)) for seed, name in enumerate(names)]
    for count in (2, 4):
        split = find_split(Pairs(train=files[:count], held_out_from="each"), "validation")
        assert [e.lines[0] for e in split.examples()] == [19, 20] * (count // 2)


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


@pytest.mark.parametrize(("strategy", "other_strategy"), [("auto", "each"), ("shuffled", "auto")])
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
        tokens_of(split, lmloom.get("tokenizer", "byte")())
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


def test_a_cut_at_the_end_keeps_the_fingerprint_that_stored_runs_have():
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


def test_a_corpus_is_scanned_once_until_it_changes(monkeypatch):
    monkeypatch.setattr("lmloom_data.cache._COARSEST_CLOCK", 0.02)
    monkeypatch.setattr("lmloom_data.cache._SMALL", 0)
    reads, read = [], Text.read
    monkeypatch.setattr(Text, "read", lambda *given: reads.append(1) or read(*given))

    def digest(**options):
        data = Text(train="input.txt", **options)
        corpus = lmloom.get("corpus", "files")().open(data, lmloom.Console(False), training=False)
        return corpus.split("validation").fingerprint.partition("[")[0]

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
