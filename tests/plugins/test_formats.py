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
from lmloom._data import json_stream
from lmloom_data.separators import separated


def reader(kind, files, **options):
    for name, content in files.items():
        content = content.encode() if isinstance(content, str) else content
        Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return lmloom.get("data", kind)(train=[*files], **options)


def read(kind, content, name="data", **options):
    data = reader(kind, content if isinstance(content, dict) else {name: content}, **options)
    if kind == "text":
        return ["".join(document) for document in data.read(data.train.sources())]
    return list(data.examples(data.train.sources()))


def labels(content, **options):
    data = reader("table", {"data": content}, **options)
    return data.labels(sorted({each.targets[0] for each in data.examples(data.train.sources())}))


ROW = {"text": "a]", "label": "x", "source": "s", "target": "t", "chosen": "c", "rejected": "r"}
ROWS = [ROW | {"prompt": prompt} for prompt in ("p", '"q",\n')]


@pytest.mark.parametrize("name", ["data.json", "data.json.gz", "data.jsonl", "data"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("kind", ["text", "table", "pairs", "preferences"])
def test_an_array_reads_as_json_lines_do(kind, indent, name):
    options = {"text": {"field": "text"}, "preferences": {"ignore": ("label",)}}.get(kind, {})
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
        patch.setattr(json_stream, "_BLOCK", block)
        stream = json_stream.JsonStream("a", io.StringIO(json.dumps(rows, indent=indent)))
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


@pytest.mark.parametrize("name", ["docs.json", "docs.json.gz"])
@pytest.mark.parametrize("content", [json.dumps(ROWS, indent=1), json.dumps(ROW)], ids=["[", "{"])
def test_json_is_not_prose_unless_that_is_meant(content, name):
    with pytest.raises(LmloomError, match=r"holds JSON records \(text, .*data\.field"):
        read("text", content, name)
    assert read("text", content, name, field="") == [content]


@pytest.mark.parametrize(
    "files",
    [{"a.py": "pass", "b.json": '{"a": 1}'}, {"a.txt": '[{"a": 1}]'}, {"a.csv": "id,text\n1,a"}],
)
def test_what_may_be_meant_as_prose_is_read_with_a_warning(files):
    with pytest.warns(UserWarning, match=r"seems to hold records.*data\.field"):
        assert read("text", files) == [*files.values()]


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


def test_a_markdown_table_has_no_row_of_dashes():
    table = "| text | label |\n|:-----|------:|\n| fine | good |\n"
    assert read("table", table) == [Example("fine", "good")]


@pytest.mark.parametrize(
    ("kind", "content", "options", "message"),
    [
        ("table", "Text,Label\na,x\n", {}, "line 1: this looks like a header"),
        ("table", "label,sentence\nx,a\n", {"text": "2", "label": "1"}, "looks like a header"),
        ("pairs", "source\ttarget\na\tb\n", {}, "looks like a header"),
        ("pairs", "1\tein\tone\n", {}, r'column 1 looks like an id.* data\.source = "2"'),
        ("preferences", "0,p,a,b\n", {}, r"looks like an id, and is read as data\.prompt"),
    ],
)
def test_a_first_row_that_speaks_against_the_columns_is_pointed_out(
    kind, content, options, message
):
    with pytest.warns(UserWarning, match=message):
        read(kind, content, header=False, **options)


@pytest.mark.parametrize("texts", [100, 12])
def test_a_label_before_its_text_is_pointed_out(texts):
    rows = "".join(f"{'xy'[n % 2]}\tfilm {n % texts}\n" for n in range(100))
    with pytest.warns(UserWarning, match=f'column "2" is read as the label, and has {texts} '):
        labels(rows, header=False)
    assert labels(rows, header=False, text="2", label="1") == ["x", "y"]


def table(*marks):
    return "text,label\n" + "".join(f"film {n},{mark}\n" for n, mark in enumerate(marks))


@pytest.mark.parametrize("mark", ["-", "-1", "?", "N/A", "-1.0"])
def test_a_mark_for_no_label_is_pointed_out_and_can_be_skipped(mark):
    content = table(*"01" * 10, mark)
    with pytest.warns(UserWarning, match=r"line 22: .* 1 of 21 rows, set data\.skip_labels"):
        assert mark in labels(content)
    assert labels(content, skip_labels=(mark,)) == ["0", "1"]
    assert mark in labels(content, skip_labels=())


@pytest.mark.parametrize("marks", ["-1 1", "-1 +1", "- +", "- 0 +", "-1 0 1", "-2 -1 0 1 2"])
def test_a_scale_has_no_such_mark(marks):
    assert labels(table(*marks.split() * 5)) == sorted(marks.split())


def test_numbers_and_nulls_can_be_skipped():
    rows = [{"text": "a", "label": label} for label in (-1, None, 0)]
    assert read("table", json.dumps(rows), skip_labels=(-1, "")) == [Example("a", "0")]


def test_a_second_column_of_tags_is_pointed_out():
    content = "#\ta source\n1\tFC\tB-ORG\tO\n2\tKöln\tI-ORG\tB-LOC\n"
    with pytest.warns(UserWarning, match=r"column 3 has B-ORG.* column 4 has B-LOC.*data\.tag"):
        read("conll", content)
    assert read("conll", content, tag=3) == [Example(("FC", "Köln"), ("B-ORG", "I-ORG"))]


@pytest.mark.parametrize("tags", [["O", "B-PER"], ["DET", "NOUN"]])
def test_a_tag_before_its_word_is_pointed_out(tags):
    content = "".join(f"{tags[n % 2]}\tw{n}\n" for n in range(9))
    with pytest.warns(UserWarning, match=f"from column 2, but column 1 has {min(tags)}"):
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
def test_a_separator_is_pointed_out_and_can_be_named(separator, length):
    content = f"{'a' * length}\n{separator}\nb c\n\nd"
    with pytest.warns(UserWarning, match="data.document_separator") as caught:
        assert read("text", content) == [content]
    assert [separator in str(each.message) for each in caught] == [True]
    assert read("text", content, document_separator="") == [content]
    assert read("text", content, document_separator=separator) == ["a" * length, "b c\n\nd"]
    lines = read("text", content, document_separator=separator, documents="line")
    assert lines == ["a" * length, "b c", "d"]


def test_a_separator_that_is_only_mentioned_is_none():
    text = 'GPT-2 has `<|endoftext|>` and T5 has "</s>". It costs <s>ten</s> nine <unk>.'
    assert read("text", text) == [text]


@given(st.lists(st.text("a<> \n", max_size=4), max_size=12), st.sampled_from(["<>", "<", "\n\n"]))
def test_documents_do_not_depend_on_the_blocks(blocks, separator):
    expected = [text.strip() for text in "".join(blocks).split(separator) if text.strip()]
    assert ["".join(document) for document in separated([blocks], separator)] == expected
