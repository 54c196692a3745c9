"""Files that could be taken for something else: they are read rightly, or the cause is named."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom import Example, LmloomError, Source
from lmloom_data import records
from lmloom_data.text import separated
from unique import read, reader


def labels(content, **options):
    data = reader("table", {"data": content}, **options)
    return data.labels(sorted({each.targets[0] for each in data.examples(data.train.sources())}))


ROW = {"text": "a]", "label": "x", "source": "s", "target": "t", "chosen": "c", "rejected": "r"}
ROWS = [ROW | {"prompt": prompt} for prompt in ("p", '"q",\n')]


@pytest.mark.parametrize("name", ["data.json", "data.json.gz", "data.jsonl", "data"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("kind", ["text", "table", "pairs", "preferences"])
def test_an_array_reads_as_json_lines_do(kind, indent, name):
    unused = ("label",) if kind == "preferences" else ("label", "prompt")
    options = {"field": "text"} if kind == "text" else {"ignore": unused}
    expected = read(kind, "\n".join(map(json.dumps, ROWS)), **options)
    assert len(expected) == 2
    assert read(kind, json.dumps(ROWS, indent=indent), name, **options) == expected


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.integers(), max_size=2)),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_a_record_may_straddle_any_block(rows, indent, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK", block)
        stream = records.JsonStream("a", io.StringIO(json.dumps(rows, indent=indent)))
        assert [value for _, value in stream] == rows


def test_objects_over_several_lines_need_no_array():
    found = lmloom.records(Source("a", "".join(json.dumps(row, indent=1) + "\n" for row in ROWS)))
    assert [(record.line, record.fields) for record in found] == [(1, ROWS[0]), (10, ROWS[1])]


def test_an_array_on_one_line_is_never_held_whole():
    Path("big.json").write_text(json.dumps([{"text": "a" * 1000}] * 8000))
    tracemalloc.start()
    count = sum(1 for _ in lmloom.records(Source("big.json")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 10**6) == (8000, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"txt": "b"}]', 'line 2, record 2: there is no column "text"'),
        ('[{"text": "a"},\n{"text":\n b}]', "line 3: this is not valid JSON"),
        ('[{"text": "a"}\n{"text": "b"}]', 'line 2: .*expected ","'),
        ('[{"text": "a"}', "line 1: .*ends too soon"),
    ],
)
def test_a_bad_array_is_refused_with_its_place(content, message):
    with pytest.raises(LmloomError, match=message):
        read("text", content, field="text")


@pytest.mark.parametrize("name", ["docs.json", "docs.json.gz", "docs.txt"])
@pytest.mark.parametrize("content", [json.dumps([ROW], indent=1), json.dumps(ROW)], ids=["[", "{"])
def test_json_is_not_prose_unless_that_is_meant(content, name):
    assert read("text", content, name) == ["a]"]
    assert read("text", content, name, field="") == [content]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"a, b"\n'),
        ("a.csv", "Exported today;\n\nID;Review Text\n1;a, b\n"),
        ("a.csv", 'Comment\n"a, b"\n'),
        ("a.txt", "id\tbody\n1\ta, b\n"),
        ("a.jsonl", '{"content": "a, b", "url": "x"}'),
    ],
)
def test_the_text_of_records_is_found_by_its_usual_name(name, content):
    assert read("text", content, name) == ["a, b"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "pass", "b.json": '{"a": 1}'},
        {"a.txt": '[{"a": 1}]'},
        {"a.csv": "body,comment\na,b"},
        {"a.csv": "fine,praise\nwell,comment\nso so,praise"},
        {"a.txt": "id\tsentence_A\tsentence_B\n1\ta\tb"},
    ],
)
def test_records_whose_text_is_in_doubt_are_refused(files):
    with pytest.raises(LmloomError, match=r"holds records.*data\.field"):
        read("text", files)
    assert read("text", files, field="") == [*files.values()]


@pytest.mark.parametrize("text", ["Text, please\nNo, thanks", "Story\n\nOnce", "a,b\ntext,c"])
def test_prose_that_starts_like_a_header_is_prose(text):
    assert read("text", text, "a.txt") == [text]


def written(write):
    write("made")
    return Path("made").read_bytes()


def zipped(member):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "text")

    return written(write)


def tarred():
    with tarfile.open("made", "w") as archive:
        archive.addfile(tarfile.TarInfo("empty.txt"))
    return Path("made").read_bytes()


def database(path):
    connection = sqlite3.connect(path)
    connection.execute("create table texts (text)")
    connection.close()


def array():
    np.save("made.npy", np.arange(3))
    return Path("made.npy").read_bytes()


FOREIGN = {
    "zip": lambda: zipped("a.txt"),
    "xlsx": lambda: zipped("xl/workbook.xml"),
    "tar": tarred,
    "zstd": lambda: b"\x28\xb5\x2f\xfd\0",
    "xz": lambda: lzma.compress(b"text"),
    "bz2": lambda: bz2.compress(b"text"),
    "gzip": lambda: gzip.compress(b"text"),
    "PDF": lambda: b"%PDF-1.4\n1 0 obj\n",
    "npy": array,
    "SQLite": lambda: written(database),
}


@pytest.mark.parametrize("form", FOREIGN)
def test_every_reader_names_a_format_that_is_not_text(form):
    content = FOREIGN[form]()
    for kind in ("text", "table", "conll", "pairs", "preferences"):
        for name, encoding in [("data", "utf-8"), ("data.gz", "latin-1")]:
            with pytest.raises(LmloomError, match=f"{name} is .*{form}") as caught:
                read(kind, content, name, encoding=encoding)
            assert "binary" not in str(caught.value).partition(" is ")[2]
    assert read("text", content, binary=True)[0].encode(errors="surrogateescape") == content


@pytest.mark.parametrize("text", ["PAR1 is a gene", "BZh9 and PK", "%PDF-1.4 is old", "a\0b c d e"])
def test_text_that_starts_like_a_format_is_text(text):
    assert read("text", text) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["plain words", "простые слова"])
def test_utf_16_without_a_bom_is_not_taken_for_utf_8(text, encoding):
    with pytest.raises(LmloomError, match="looks like UTF-16"):
        read("text", text.encode(encoding))
    assert read("text", text.encode(encoding), encoding=encoding) == [text]


@pytest.mark.parametrize("inside", "\r\v\f\x1c\x85\u2028\u2029")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
def test_only_a_line_end_ends_an_aligned_line(inside, end):
    sides = [[f"{n}{inside}x" if n == odd else f"{n}" for n in range(20)] for odd in (0, 15)]
    files = {name: end.join(side) + end for name, side in zip(("a.de", "a.en"), sides, strict=True)}
    assert read("pairs", files) == [*map(Example, *sides)]


@pytest.mark.parametrize("german", ["a\rb\rc\rd\r", "a\rb\rc\rd\n", "a\nb\rc\r\nd"])
def test_old_and_mixed_line_ends_still_align(german):
    assert read("pairs", {"a.de": german, "a.en": "A\nB\nC\nD"}) == [*map(Example, "abcd", "ABCD")]


def test_a_code_fence_round_a_table_is_no_row():
    assert read("table", "```csv\ntext,label\nfine,good\n```\n") == [Example("fine", "good")]


def test_a_markdown_table_has_no_row_of_dashes():
    table = "| text | label |\n|:-----|------:|\n| fine | good |\n"
    assert read("table", table) == [Example("fine", "good")]


@pytest.mark.parametrize(
    ("kind", "content", "options", "message"),
    [
        ("table", "Text,Label\na,x\n", {}, "line 1: this looks like a header"),
        ("table", "label,sentence\nx,a\n", {"text": "2", "label": "1"}, "looks like a header"),
        ("pairs", "source\ttarget\na\tb\n", {}, "looks like a header"),
        ("pairs", "1\tein\tone\n", {}, r"3 columns.* data\.source and data\.target by number"),
        ("preferences", "0,p,a,b\n", {}, r"4 columns.* data\.prompt and"),
    ],
)
def test_a_first_row_that_speaks_against_the_columns_is_refused(kind, content, options, message):
    with pytest.raises(LmloomError, match=message):
        read(kind, content, header=False, **options)


@pytest.mark.parametrize("texts", [100, 12, 4])
def test_a_label_before_its_text_is_refused(texts):
    rows = "".join(f"{'xy'[n % 2]}\tfilm {n % texts}\n" for n in range(100))
    with pytest.raises(LmloomError, match=f'column "2" is read as the label, and has {texts} '):
        labels(rows, header=False)
    assert labels(rows, header=False, text="2", label="1") == ["x", "y"]


def table(*marks):
    return "text,label\n" + "".join(f"film {n},{mark}\n" for n, mark in enumerate(marks))


@pytest.mark.parametrize("mark", ["-", "-1", "?", "N/A", "-1.0"])
def test_a_mark_for_no_label_is_refused_and_can_be_skipped(mark):
    content = table(*"01" * 10, mark)
    with pytest.raises(LmloomError, match=r"line 22: .* 1 of 21 rows, set data\.skip_labels"):
        labels(content)
    assert labels(content, skip_labels=(mark,)) == ["0", "1"]
    assert mark in labels(content, skip_labels=())


@pytest.mark.parametrize("marks", ["-1 1", "-1 +1", "- +", "- 0 +", "-1 0 1", "-2 -1 0 1 2"])
def test_a_scale_has_no_such_mark(marks):
    assert labels(table(*marks.split() * 5)) == sorted(marks.split())


@pytest.mark.parametrize(
    ("marks", "problem"),
    [
        (["bug", "other", "billing|bug"], "several labels"),
        (["bug", "other", '"billing, bug"'], "several labels"),
        (["bug", "billing", "billing/bug"], "several labels"),
        (["['a']", "['b']", "\"['a', 'b']\""], "several labels"),
        (["1", "2", "1.5"], "is a score"),
        (["1", "2", '"0,5"'], "is a score"),
    ],
)
def test_lists_and_scores_are_no_classes_unless_that_is_meant(marks, problem):
    with pytest.raises(LmloomError, match=rf"line 4: .* {problem}.*skip_labels = \[\]"):
        labels(table(*marks * 5))
    assert len(labels(table(*marks * 5), skip_labels=())) == 3


@pytest.mark.parametrize(
    "marks", [["Sci/Tech", "World"], ["good", "very good"], ["1.0", "2.0"], ["C", "C++"]]
)
def test_names_with_marks_in_them_are_classes(marks):
    assert labels(table(*marks * 5)) == marks


@pytest.mark.parametrize("name", ["context", "weight"])
@pytest.mark.parametrize(("kind", "header"), [("table", "text,label"), ("pairs", "source,target")])
def test_a_column_that_bears_on_what_is_learned_is_refused_by_name(kind, header, name):
    files = {"a.csv": f"id,{header},{name},\n1,a,b,,\n2,c,d,0,\n"}
    with pytest.raises(LmloomError, match=rf'line 3: "{name}" bears on.*data\.ignore'):
        read(kind, files)
    assert read(kind, files, ignore=(name,)) == [Example("a", "b"), Example("c", "d")]
    data = reader(kind, files, ignore=(name,))
    assert [*data.ignored_fields(data.train.sources())] == ["id", name]


def test_a_context_is_not_lost_in_predicting():
    with pytest.raises(LmloomError, match='"context" bears on'):
        list(reader("table", {"a": ""}).inputs(Source("a.csv", "context,text\nTom is 7.,Old?")))


def test_tagged_words_with_weights_are_refused():
    content = "word\ttag\tweight\nAda\tB-PER\t0\nis\tO\t1\n"
    with pytest.raises(LmloomError, match=r'"weight" bears on.*data\.tag = 2'):
        read("conll", content)
    assert read("conll", content, tag=2) == [Example(("Ada", "is"), ("B-PER", "O"))]
    data = reader("conll", {"a": "Ada NNP B-PER\n"})
    assert [*data.ignored_fields(data.train.sources())] == ["column 2"]


def test_numbers_and_nulls_can_be_skipped():
    rows = [{"text": "a", "label": label} for label in (-1, None, 0)]
    assert read("table", json.dumps(rows), skip_labels=(-1, "")) == [Example("a", "0")]


def test_a_second_column_of_tags_is_refused():
    content = "#\ta source\n1\tFC\tB-ORG\tO\n2\tKöln\tI-ORG\tB-LOC\n"
    with pytest.raises(LmloomError, match=r"column 3 has B-ORG.* column 4 has B-LOC.*data\.tag"):
        read("conll", content)
    assert read("conll", content, tag=3) == [Example(("FC", "Köln"), ("B-ORG", "I-ORG"))]


@pytest.mark.parametrize("tags", [["O", "B-PER"], ["DET", "NOUN"]])
def test_a_tag_before_its_word_is_refused(tags):
    content = "".join(f"{tags[n % 2]}\tw{n}\n" for n in range(9))
    with pytest.raises(LmloomError, match=f"from column 2, but column 1 has {min(tags)}"):
        read("conll", content)
    assert read("conll", content, word=2, tag=1)[0].texts[0] == "w0"


def test_bmes_becomes_iob2():
    (found,) = read("conll", "北 B-LOC\n京 M-LOC\n市 E-LOC\n和 O\n沪 S-LOC\n")
    assert found.targets == ("B-LOC", "I-LOC", "I-LOC", "O", "B-LOC")


@pytest.mark.parametrize(
    "content",
    [
        "a B-X\n  I-X\nb O\n",
        "a\tB-X\n \tI-X\nb\tO\n",
        "a\tB-X\n\tI-X\nb\tO\n",
        "1\ta\tB-X\n2\t \tI-X\n3\tb\tO\n",
        "a n B-X\n  w I-X\nb n O\n",
    ],
)
def test_a_word_may_be_a_blank(content):
    assert read("conll", content) == [Example(("a", " ", "b"), ("B-X", "I-X", "O"))]


@pytest.mark.parametrize("separator", ["<|endoftext|>", "</s>", "<eos>", "[EOS]"])
@pytest.mark.parametrize("length", [5, 2**18 - 3], ids=["short", "across blocks"])
def test_a_usual_separator_ends_a_document(separator, length):
    content = f"{'a' * length}\n{separator}\nb c\n\nd"
    assert read("text", content) == ["a" * length, "b c\n\nd"]
    assert read("text", content, documents="line") == ["a" * length, "b c", "d"]
    assert read("text", content, document_separator="") == [content]


def test_a_special_token_ends_a_document_within_a_line_or_a_record():
    assert read("text", "One.<|endoftext|>Two. <|endoftext|> Three") == ["One.", "Two.", "Three"]
    rows = [{"text": "One.<|endoftext|>"}, {"text": "Say <eos> to stop."}]
    assert read("text", json.dumps(rows)) == ["One.", "Say <eos> to stop."]


@pytest.mark.parametrize(
    ("before", "separator", "after"),
    [
        ("the token", "<|endoftext|>", "is last"),
        ("a b", "<eos>", "c d"),
        ("<s> a b", "</s>", "\n<s> c"),
        ("a" * (5 * 2**18 - 4), "<|endoftext|>", "B"),
    ],
    ids=["in a sentence", "in a line", "a closing tag", "late"],
)
def test_a_doubtful_separator_is_refused_until_it_is_named(before, separator, after):
    content = f"{before} {separator} {after}"
    with pytest.raises(LmloomError, match=r"data\.document_separator"):
        read("text", content)
    assert read("text", content, document_separator=separator) == [before, after.strip()]


def test_a_separator_that_is_only_mentioned_is_none():
    text = 'GPT-2 has `<|endoftext|>` and T5 has "</s>". It costs <s>ten</s> nine <unk>. ids[EOS]\n'
    assert read("text", text) == [text]


@given(st.lists(st.text("a<> \n", max_size=4), max_size=12), st.sampled_from(["<>", "<", "\n\n"]))
def test_documents_do_not_depend_on_the_blocks(blocks, separator):
    expected = [text.strip() for text in "".join(blocks).split(separator) if text.strip()]
    assert ["".join(document) for document in separated([blocks], separator)] == expected
