"""Tables, CoNLL files and pairs, as people save them."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
import unique
from lmloom import Example, LmloomError, Source

ROWS = [("a fine, warm film", "good"), ('dull; "really" dull', "bad"), ("café", "good")]
CLEAN = [Example((text,), (label,)) for text, label in ROWS]


def read(kind, *contents, names=("data.txt", "other.txt"), **options):
    return unique.read(kind, dict(zip(names, contents, strict=False)), **options)


def written(rows, header=("text", "label"), **form):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | form).writerows([header, *rows])
    return buffer.getvalue()


SAVED = {
    "csv": written(ROWS),
    "a BOM and CRLF": "\ufeff" + written(ROWS, lineterminator="\r\n"),
    "semicolons": written(ROWS, delimiter=";"),
    "a hint for Excel": "sep=;\n" + written(ROWS, delimiter=";"),
    "tabs from a spreadsheet": written(ROWS, delimiter="\t"),
    "all quoted": written(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "tabs, unquoted": "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in ROWS),
    "a title": "Reviews, by text\n\nexported today\n" + written(ROWS),
    "blank rows": written([ROWS[0], (), ("", ""), *ROWS[1:], ()]),
    "case and spaces": written([(a, f" {b} ") for a, b in ROWS], (" Text", "LABEL ")),
    "empty columns": written([(*row, "", "") for row in ROWS], ("text", "label", "", "")),
    "an index": written([(i, b, a) for i, (a, b) in enumerate(ROWS)], ("", "label", "text")),
    "json lines": "".join(json.dumps({"Text": a, "label": b}) + "\n\n" for a, b in ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(form):
    assert read("table", SAVED[form]) == CLEAN


CELLS = st.text('ab ,;"\n\té', min_size=1, max_size=6).filter(str.strip)


@given(
    st.lists(st.tuples(CELLS, st.sampled_from("xy")), min_size=1, max_size=4), st.sampled_from(",;")
)
def test_what_the_csv_module_writes_comes_back(rows, delimiter):
    source = Source("a.csv", written(rows, delimiter=delimiter, quoting=csv.QUOTE_ALL))
    found = lmloom.records(source, columns={"text": "", "label": ""}, quoted=True)
    assert [(record.text("text"), record.text("label")) for record in found] == rows


@pytest.mark.parametrize(
    "texts", [['"open', "middle", 'close"'], ['"open', "b"], ['"a" b', 'five " nails']]
)
def test_a_lone_quote_swallows_no_row(texts):
    content = "".join(f"{text}\tx\n" for text in texts)
    found = read("table", f"text\tlabel\n{content}")
    assert [example.texts[0] for example in found] == texts


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_newline_stays_in_its_cell_and_counts_as_a_line(delimiter):
    found = read("table", written([("one\ntwo", "x"), ("three", "y")], delimiter=delimiter))
    assert [(e.texts, e.lines) for e in found] == [(("one\ntwo",), (2,)), (("three",), (4,))]


def test_columns_without_a_header_go_by_number_and_json_labels_may_be_numbers():
    assert read("table", "a, b\tx\n", header=False) == [Example(("a, b",), ("x",))]
    assert read("table", "a;b;x\n", header=False, text=("1", "2")) == [Example(("a", "b"), ("x",))]
    assert read("table", '{"text": "a", "label": 0}') == [Example(("a",), ("0",))]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\na,x\nb,c,y\n", {}, "line 3: 3 cells for 2 columns"),
        ('text,label\n"a, b",x\nb\n', {}, "line 3: 1 cell for"),
        ('text,label\n"a, b",x\n"b,y\nc,z\n', {}, "line 3: .* data.quoted = false"),
        ("Title\nsentence,label\na,x\n", {}, 'line 2: there is no column "text".* data.text'),
        ("text,labels\na,x\n", {}, 'no column "label". Did you mean "labels"'),
        ("a\tx\n", {}, "data.header"),
        ('text;label\n"a";"x" \n', {}, "line 2: .* data.quoted"),
        ("a,b;x\n", {"header": False}, "data.separator"),
        ("text,label,Text\na,x,b\n", {}, 'line 1: two columns are named "text"'),
        ("text,label\na,x\ntext,label\n", {}, "line 3: this is the header again"),
        ("text,label\na,x\n\nb, \n", {}, 'line 4: "label" is empty'),
        ('{"text": "a", "label": "x"}\n{"text": "b"}', {}, 'line 2: there is no column "label"'),
        ("\n", {}, "is empty"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(content, options, message):
    with pytest.raises(LmloomError, match=rf"data\.txt.*{message}"):
        read("table", content, **options)


WORDS = ("Ada", "King", "Babbage", "#", "London")
IOB2 = ("B-PER", "I-PER", "B-PER", "O", "B-LOC")


def columns(tags, between="\t"):
    return "".join(f"{word}{between}{tag}\n" for word, tag in zip(WORDS, tags, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        columns(IOB2),
        columns(("I-PER", "I-PER", "B-PER", "O", "I-LOC")),
        columns(("B-PER", "E-PER", "S-PER", "O", "S-LOC")),
        columns(("b-PER", "L-PER", "U-PER", "o", "U-LOC"), "  "),
        "-DOCSTART- -X- -X- O\n\n" + columns(IOB2, " NNP I-NP "),
        "\ufeff# id = 1\n# a comment here\n" + columns(IOB2, " \t").replace("\n", "\t\r\n"),
    ],
)
@pytest.mark.parametrize("gap", ["\n", "\t\n\n", " \n"])
def test_any_scheme_becomes_iob2(content, gap):
    assert read("conll", content + gap + content.lstrip("\ufeff")) == [Example(WORDS, IOB2)] * 2


def test_a_sentence_may_start_with_a_hash():
    assert read("conll", "#1\tO\n\n# O\nb O\n")[1] == Example(("#", "b"), ("O", "O"))


def test_conllu_gives_its_words_without_ranges_and_empty_nodes():
    rows = [
        ("1-2", "im", "_"),
        ("1", "in", "ADP"),
        ("2", "dem", "DET"),
        ("2.1", "x", "X"),
        ("3", "New York", "PROPN"),
    ]
    content = "# text = im\n" + "".join(
        f"{n}\t{w}\t_\t{t}\t{t.lower()}" + "\t_" * 5 + "\n" for n, w, t in rows
    )
    assert read("conll", content) == [Example(("in", "dem", "New York"), ("ADP", "DET", "PROPN"))]
    assert read("conll", content, tag=5)[0].targets == ("adp", "det", "propn")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a O\n\nb O\nc\n", "line 4: it has 1 columns, and line 1 has 2"),
        ("a B-X\nb PER\n", 'line 2: "PER" is no entity tag.*data.scheme'),
        ("a,O\nb,O\n", "line 1: expected a word in column 1 and its tag in column 2"),
    ],
)
def test_a_bad_conll_file_is_refused_with_its_place(content, message):
    with pytest.raises(LmloomError, match=rf"data\.txt, {message}"):
        read("conll", content)


PAIRS = [Example(("eins, zwei",), ("one, two",)), Example(("drei",), ("three",))]
GERMAN, ENGLISH = "eins, zwei\ndrei\n", "one, two\nthree\n"


def test_pairs_come_from_two_files_or_two_columns():
    rows = [(*each.texts, *each.targets) for each in PAIRS]
    assert read("pairs", GERMAN, ENGLISH + "\n\n") == PAIRS
    assert read("pairs", "\ufeff\r\neins, zwei \r\ndrei", "\n" + ENGLISH) == PAIRS
    assert read("pairs", written(rows, ("Source", "Target"), delimiter="\t")) == PAIRS
    assert read("pairs", *[written(rows, ("de", "en"))] * 2, source="de", target="en") == PAIRS * 2
    assert read("pairs", "eins, zwei\tone, two\ndrei\tthree", header=False) == PAIRS
    assert read("pairs", ENGLISH, GERMAN, names=("a.en", "a.de"), source="de", target="en") == PAIRS


@pytest.mark.parametrize("names", [["test.de"], ["test.en"], ["test.en", "test.de"]])
def test_an_aligned_file_finds_its_sibling(names):
    Path("test.de").write_text(GERMAN)
    Path("test.en").write_text(ENGLISH)
    reader = lmloom.get("data", "pairs")(train=["train.de", "train.en"])
    assert list(reader.examples([*map(Source, names)])) == PAIRS


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([GERMAN, "one\n"], r"data\.txt, line 2: .*other\.txt ends before it.* 2 and 1"),
        (["a\n\nc\n", "a\nb\nc\n"], r"data\.txt, line 2: it is blank"),
        (["a\tb\n", "c\td\n"], "look like tables"),
        ([GERMAN], 'no column "source".*data.header'),
    ],
)
def test_bad_pairs_are_refused_with_their_place(contents, message):
    with pytest.raises(LmloomError, match=message):
        read("pairs", *contents)


def test_aligned_files_pair_by_suffix_in_any_order_and_never_by_the_alphabet():
    for name in ("a.de", "b.de", "a.en", "b.en"):
        Path(name).write_text(GERMAN if name.endswith("de") else ENGLISH)
    pairs = lmloom.get("data", "pairs")
    reader = pairs(train=["a.de", "b.de", "b.en", "a.en"])
    assert list(reader.examples(reader.train.sources())) == PAIRS * 2
    with pytest.raises(LmloomError, match="could be a source or a target"):
        list((reader := pairs(train="a.*")).examples(reader.train.sources()))


def test_a_cell_of_two_lines_may_hold_the_separator():
    for header in ("text,label\n", ""):
        found = read("table", f'{header}"Well, great\nfilm",x\n', header=bool(header))
        assert found == [Example("Well, great\nfilm", "x")]


def test_labels_can_be_renamed():
    assert read("table", "text,label\na,0\n", rename={"0": "bad"}) == [Example("a", "bad")]


def test_prose_is_not_taken_for_a_table():
    reader = lmloom.get("data", "table")(train="a")
    assert (
        reader.inputs(Source("a.txt", "Text: me\nno call, text, or mail\nbad, very, bad")) is None
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1\tParis\tB-LOC\n2\tis\tO\n", "Paris is"),
        ("1990" + " a" * 8 + " O\nwas" + " a" * 8 + " O\n", "1990 was"),
        ("# newdoc\n# SYM O\n#a=b NN B-X\nc NN O\n", "# #a=b c"),
        ("# id 1\tdomain=en\na _ _ O\n", "a"),
        ("Word\tTag\n# sentence1\nthe\tDET\n", "the"),
    ],
)
def test_the_words_of_a_conll_file_are_found_among_its_other_lines(content, words):
    assert [example.texts for example in read("conll", content)] == [tuple(words.split())]


def test_preferences_come_from_json_lines_or_csv():
    expected = [Example("Say: ", ("yes, sure", "no"))]
    row = {"prompt": "Say: ", "chosen": "yes, sure", "rejected": "no"}
    assert read("preferences", json.dumps(row)) == expected
    assert read("preferences", written([row.values()], [*map(str.title, row)])) == expected


@pytest.mark.parametrize(
    ("prompt", "answers"),
    [
        ("Q: hi\nA:", (" the cat", " then")),
        ("a b", ("", " c")),
        ("", ("ab", "ac")),
        ("你好", ("吗", "啊")),
    ],
)
def test_without_a_prompt_it_is_the_common_start(prompt, answers):
    row = {"chosen": prompt + answers[0], "rejected": prompt + answers[1]}
    assert read("preferences", json.dumps(row)) == [Example(prompt, answers)]


def test_bad_preferences_are_reported_with_their_lines():
    with pytest.warns(UserWarning, match="data.txt") as caught:
        found = read(
            "preferences", "prompt,chosen,rejected\np,a,a\np,a,\np,b,b\n", empty_answers="warn"
        )
    assert found == [Example("p", ("a", ""))]
    assert [str(each.message).partition(", ")[2] for each in caught] == [
        "lines 2, 4: the answers are equal, so the pair is left out",
        "line 3: an answer is empty",
    ]
    whole = '{"prompt": "p", "chosen": "a", "rejected": "b"}\n'
    for name in ("prompt", "rejected"):
        with pytest.raises(LmloomError, match=f'line 2: .*"{name}"'):
            read("preferences", whole + whole.replace(name, "other"))


def test_an_answer_keeps_its_first_space_unless_the_header_has_one_too():
    kept, _ = read("pairs", 'source,target\nThe sky is, blue\n"Well, ",yes\n')
    (typed,) = read("pairs", "source, target\nThe sky is, blue\n")
    assert (kept.targets, typed.targets) == ((" blue",), ("blue",))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufefftext,label\ncafe,1\n", {"encoding": "utf-8"}),
        ("sep=;\ncafe;1\n", {"header": False}),
        ('text,label\ncafe, "1"\n', {}),
        ('\n\ufeff{"text": "cafe", "label": 1.0}\n', {}),
    ],
)
def test_more_ways_to_save_one_row(content, options):
    assert read("table", content, names=["a.jsonl" if "{" in content else "a.csv"], **options) == [
        Example("cafe", "1")
    ]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("table", "text,label,\nfine,good,\ndull, slow,bad\n", "line 3: 3 cells for 2 columns"),
        ("table", "text,label\na,b\n\ufefftext,label\nc,d\n", "line 3: this is the header again"),
        (
            "preferences",
            '{"chosen": "a", "rejected": "b"}\n{"prompt": "p", "chosen": "a", "rejected": "b"}',
            'line 1: "prompt" is missing',
        ),
    ],
)
def test_what_could_be_misread_is_refused(kind, content, message):
    with pytest.raises(LmloomError, match=message):
        read(kind, content)


@pytest.mark.parametrize(
    "content", ["text\tPOS tag\nA\tX\nb\tY", "Sentence\tWord\tPOS\n7\tA\tX\n7\tb\tY"]
)
def test_a_header_over_tagged_words_is_no_word(content):
    assert read("conll", content) == [Example(("A", "b"), ("X", "Y"))]


def test_a_new_sentence_id_starts_a_sentence():
    found = read("conll", "sentence_id word tag\n0 A X\n0 b Y\n1 C X\n")
    assert [each.texts for each in found] == [("A", "b"), ("C",)]


def test_a_table_to_predict_is_found_under_its_title():
    reader, rows = lmloom.get("data", "table")(train="a"), "Reviews\n\ntext,label\nfine,good\n"
    assert list(reader.inputs(Source("a.txt", rows))) == [("fine",)]
    assert reader.inputs(Source("a.txt", "Reviews\nsome, text, here\n")) is None


@pytest.mark.parametrize(("choice", "count"), [("keep", 2), ("skip", 1)])
def test_a_choice_about_empty_answers_ends_the_warning(choice, count):
    data = lmloom.get("data", "preferences")(
        train={"text": "prompt,chosen,rejected\na,b,c\na,b,\n"}, empty_answers=choice
    )
    assert len([*data.examples(data.train.sources())]) == count
