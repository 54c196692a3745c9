"""Compressed files, Parquet, Arrow and tables in memory give what plain JSON Lines gives."""

import bz2
import gzip
import json
import lzma
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmloom
from support import python, slow, slow_except, tiny, train
from unique import find_split

pa, feather, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.feather", "pyarrow.parquet"))

ROWS = [
    {"Text": f"the {n} é\nowl", "label": n % 2, "target": "hoots", "chosen": "a", "rejected": "b"}
    for n in range(600)
]
READERS = {
    "text": {"field": "text"},
    "table": {},
    "pairs": {"source": "text", "ignore": ("label",)},
    "preferences": {"prompt": "text", "ignore": ("label",)},
}
PACKERS = {
    ".gz": gzip.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".XZ": lzma.compress,
    ".bz2": bz2.compress,
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def written(name, write):
    def make(rows):
        write(pa.Table.from_pylist(rows), name)
        return name

    return make


def packed(suffix):
    def make(rows):  # in two members, as a parallel packer writes it
        halves = (PACKERS[suffix](lines(half)) for half in (rows[:300], rows[300:]))
        Path(name := f"rows.jsonl{suffix}").write_bytes(b"".join(halves))
        return name

    return make


def write_stream(table, name):
    with pa.ipc.new_stream(name, table.schema) as writer:
        writer.write_table(table, 300)


FORMS = {
    **{suffix: packed(suffix) for suffix in PACKERS},
    "parquet": written("rows.parquet", lambda t, n: parquet.write_table(t, n, row_group_size=300)),
    "misnamed parquet": written("rows.jsonl.gz", parquet.write_table),
    "feather": written("rows.feather", feather.write_feather),
    "arrow stream": written("rows.arrow", write_stream),
    "dicts": list,
    "arrow table": pa.Table.from_pylist,
    "pandas": lambda rows: pytest.importorskip("pandas").DataFrame(rows),
    "datasets": lambda rows: pytest.importorskip("datasets").Dataset.from_list(rows),
}
WITH_ROWS = [name for name in FORMS if name not in PACKERS]


def read(reader, source, **options):
    data = lmloom.get("data", reader)(train=source, **READERS[reader] | options)
    return find_split(data, "train").fingerprint


@pytest.mark.parametrize("form", slow_except(FORMS, ".gz", ".zst", "parquet", "datasets"))
def test_every_reader_gets_the_same_records_from_every_form(form):
    Path("plain.jsonl").write_bytes(lines(ROWS))
    source = FORMS[form](ROWS)
    for reader in READERS:
        assert read(reader, source) == read(reader, "plain.jsonl")


@pytest.mark.parametrize("form", WITH_ROWS)
def test_a_null_and_a_missing_column_are_named_with_their_row(form):
    source = FORMS[form]([*ROWS[:400], ROWS[0] | {"Text": None}])
    with pytest.raises(lmloom.LmloomError, match=r'(rows\.\S+|memory), row 401: "text" is missing'):
        read("text", source)
    with pytest.raises(lmloom.LmloomError, match=r'row 1: .*"lable".*label'):
        read("table", source, label="lable")
    with pytest.raises(lmloom.LmloomError, match=r"holds records \(words\).*Set data.field"):
        read("text", FORMS[form]([{"words": "a"}]), field=None)


@pytest.mark.parametrize("form", [*PACKERS, "parquet", "feather", "arrow stream"])
def test_a_shard_that_is_cut_short_is_refused(form):
    content = (path := Path(FORMS[form](ROWS))).read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(lmloom.LmloomError, match=f"cannot read .*{path.name}"):
        read("text", path)


def test_a_damaged_page_of_parquet_is_told_by_its_rows():
    options = {"row_group_size": 256, "write_page_checksum": True, "compression": None}
    parquet.write_table(pa.Table.from_pylist(ROWS), path := Path("rows.parquet"), **options)
    path.write_bytes(path.read_bytes().replace(b"the 300 ", b"the 003 "))
    with pytest.raises(lmloom.LmloomError, match=r"rows\.parquet from row 257"):
        read("text", path)


@pytest.mark.parametrize("form", [slow("parquet"), "arrow stream", ".zst"])
def test_any_damage_gives_records_or_a_message(form):
    content = (path := Path(FORMS[form](ROWS))).read_bytes()

    @settings(max_examples=30)
    @given(st.integers(0, len(content) - 1), st.binary(min_size=1, max_size=3))
    def check(place, junk):
        path.write_bytes(content[:place] + junk + content[place + len(junk) :])
        try:
            assert read("text", path)
        except lmloom.LmloomError as error:
            assert path.name in str(error)  # noqa: PT017

    check()


@pytest.mark.parametrize("form", ["dicts", "pandas", "datasets"])
def test_a_table_in_memory_trains_saves_and_is_evaluated(form):
    seen, held_out = FORMS[form](ROWS[:100]), FORMS[form](ROWS[100:120])
    model = train(tiny(data={"type": "table", "train": seen, "validation": held_out}), "run")
    figures = lmloom.load("run").evaluate(held_out)
    assert (figures["examples"], figures["loss"]) == (20, model.summary["validation"]["loss"])


@pytest.mark.slow
def test_commands_read_parquet_and_a_compressed_pipe(cli, run):
    found = cli(
        "score", "run", "--input", FORMS["parquet"](ROWS[:2]), "--set", "data.field=text", "--json"
    )
    assert [each["text"] for each in found] == [row["Text"] for row in ROWS[:2]]
    assert cli("score", "run", "--input", "rows.parquet", "--json") == found
    if sys.platform != "win32":
        Path("a.zst").write_bytes(PACKERS[".zst"](b"ab\n"))
        with open("a.zst") as pipe:
            assert (
                python("-m", "lmloom", "tokenize", "run", "--input", "-", stdin=pipe)
                == "97 98\ta|b\n"
            )
