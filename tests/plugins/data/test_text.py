import gzip
import json
from pathlib import Path

import pytest

import lmloom
from lmloom_data.text import Text
from support import tiny, train
from unique import contents

CLEAN = "première ligne\nsecond line\n\nnew paragraph\n"
DOCUMENTS = {
    "file": [CLEAN],
    "line": ["première ligne", "second line", "new paragraph"],
    "paragraph": ["première ligne\nsecond line", "new paragraph"],
}


def read(files, **options):
    return contents(Text(train=files, **options))


def saved(content, name="input.txt"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("documents", DOCUMENTS)
@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        (CLEAN, "input.txt", {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "my [1] café.txt", {}),
        (CLEAN.replace("\n", "\r"), "input.txt", {}),
        (gzip.compress(CLEAN.encode(), mtime=0), "INPUT.TXT.GZ", {}),
        (CLEAN.encode("utf-16"), "input.txt", {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), "input.txt", {"encoding": "cp1252"}),
        (
            f"\ufeff\r\n{json.dumps({'id': 1, 'body': CLEAN})}\r\n\r\n",
            "in.jsonl",
            {"field": "body"},
        ),
    ],
    ids=["clean", "windows", "old-mac", "gzip", "utf-16", "cp1252", "jsonl"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(content, name, options, documents):
    assert read(saved(content, name), documents=documents, **options) == DOCUMENTS[documents]


@pytest.mark.parametrize("documents", DOCUMENTS)
def test_a_string_reads_as_a_file_does(documents):
    assert read({"text": CLEAN.replace("\n", "\r\n")}, documents=documents) == DOCUMENTS[documents]


def test_lines_of_spaces_separate_paragraphs():
    assert read({"text": "\n\na\n \t\n\nb"}, documents="paragraph") == ["a", "b"]


def test_binary_keeps_every_byte():
    content = b"\xef\xbb\xbf\r\n\xff\x00\r" + bytes(range(256))
    (document,) = read(saved(content), binary=True)
    assert document.encode(errors="surrogateescape") == content
    spec = tiny(
        data={"train": "input.txt", "binary": True}, tokenizer={"type": "bpe", "vocab_size": 259}
    )
    assert train(spec).evaluate("input.txt")["bytes"] == len(content)


def test_lists_globs_and_folders_give_sorted_visible_files():
    for name in ("b.txt", "a.txt", "deep/c.md", ".hidden", ".git/config"):
        saved(name, f"books [old]/{name}")
    assert read("books [old]") == ["a.txt", "b.txt", "deep/c.md"]
    assert read("books [old]/*.txt") == ["a.txt", "b.txt"]
    assert read(["books [old]/b.txt", "books [old]/**/*.md"]) == ["b.txt", "deep/c.md"]


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        (b"caf\xe9 au lait", "a.txt", {}, r"a\.txt is not UTF-8.*data\.encoding.*data\.binary"),
        (b"not gzip", "a.gz", {}, r"cannot read .*a\.gz"),
        (gzip.compress(b"text" * 99, mtime=0)[:-9], "a.gz", {}, r"cannot read .*a\.gz"),
        (b"", "a.txt", {}, r"no text in .*a\.txt"),
        (b"\n \n", "a.txt", {"documents": "line"}, "no text"),
        ('{"words": "a"}', "a.jsonl", {}, r"Set data\.field"),
        (
            '{"text": "a"}\n\n{"txt": "b"}',
            "a",
            {"field": "text"},
            'line 3: there is no column "text".*txt',
        ),
        ('{"Text": 3}', "a", {"field": "text"}, 'line 1: "text" must be a string, not 3'),
        ('["a"]', "a.json", {"field": "text"}, "line 1, record 1: expected a JSON object"),
        ('{"text": "\\ud83d"}', "a", {"field": "text"}, "line 1: .*surrogate"),
        ("text", "a", {"encoding": "utf-9"}, 'no text encoding named "utf-9"'),
        ("text", "a", {"encoding": "ascii", "binary": True}, "neither an encoding"),
    ],
)
def test_a_bad_corpus_gives_the_cause(content, name, options, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        lmloom.check(tiny(data={"train": saved(content, name), **options}))


def test_a_file_that_is_named_twice_is_read_once():
    saved("b", "deep/b.txt")
    assert read([saved("a"), "*.txt", "deep/../input.txt"]) == ["a"]


@pytest.mark.parametrize("text", ["two\nlines", "word " * 99])
def test_text_in_place_of_a_path_is_told_the_way(text):
    with pytest.raises(lmloom.LmloomError, match="For the text itself"):
        read(text)
