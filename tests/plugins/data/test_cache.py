"""The token cache: shard by shard, over several processes, and without a second reading."""

import json
import os
import random
import subprocess
import sys
import time
import warnings
from pathlib import Path

import attrs
import cloudpickle
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmloom
from lmloom_data import cache
from lmloom_data.tokens import Shard, counted_targets
from support import (
    assert_same_checkpoints,
    assert_same_weights,
    new_bpe,
    sentences,
    slow,
    tiny,
    train,
)
from tasks import reviews
from unique import find_split, tokens_of

Text = lmloom.get("data", "text")


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LMLOOM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(cache, "PIECE", 20_000)


@attrs.frozen
class Noting(lmloom.get("tokenizer", "byte")):
    """It leaves a file for each batch, named for its process and holding its text."""

    folder: str = attrs.Factory(lambda: os.path.abspath("noted"))

    def tokenize_many(self, texts):
        Path(self.folder).mkdir(exist_ok=True)
        Path(self.folder, f"{os.getpid()}.{time.monotonic_ns()}").write_text("".join(texts))
        if "warn" in texts[0]:
            warnings.warn("as asked", stacklevel=1)
        return super().tokenize_many(texts)


def noted():
    """The text that was tokenised since the last call, and the processes that did it."""
    files = sorted(Path("noted").glob("*"), key=lambda path: int(path.suffix[1:]))
    found = "".join(path.read_text() for path in files), {int(path.stem) for path in files}
    for path in files:
        path.unlink()
    return found


def shards(*numbers, lines=50):
    Path("corpus").mkdir(exist_ok=True)
    for number in numbers:
        Path(f"corpus/{number:04}.txt").write_text(sentences(lines, number))
    return "".join(sentences(lines, number) for number in numbers)


def tokens(tokenizer, name="train", **options):
    data = Text(**{"train": "corpus", "validation": 0} | options)
    return tokens_of(find_split(data, name), tokenizer)


def expected():
    return [n for path in sorted(Path("corpus").glob("*")) for n in (*path.read_bytes(), 256)]


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 9)), min_size=1).filter(any), st.integers(-40, 40), st.data()
)
def test_shards_read_as_one_sequence(parts, start, data):
    whole = [value for part in parts for value in part]
    pieces = [cache.Piece(cache.key_of(part), 1, np.array(part, np.int64)) for part in parts]
    job = cache.Job(
        key="parts",
        split="train",
        files=lmloom.Files(),
        tokenizer=lmloom.get("tokenizer", "byte")(),
        size=1,
        pieces=lambda: pieces,
        convert=lambda ids: Shard(ids, counted_targets(np.bincount(ids)), {}),
    )
    joined = cache.cached(job, lmloom.Console(False), lasting=False)
    span, count = data.draw(st.slices(len(whole))), data.draw(st.integers(1, 90))
    assert joined[span.start : span.stop].tolist() == whole[span.start : span.stop]
    ring = [whole[place % len(whole)] for place in range(start, start + count)]
    assert joined.ring(start, count).tolist() == ring
    assert joined.frequencies(10).tolist() == [whole.count(value) for value in range(10)]


@pytest.mark.parametrize("added", [0, 3, 9])
def test_one_more_shard_is_all_that_is_tokenised(added):
    shards(2, 4, 6)
    tokens(Noting())
    noted()
    new = shards(added)
    assert tokens(Noting())[:].tolist() == expected()
    assert noted()[0] == new


def test_many_small_files_share_shards_and_one_more_redoes_few(monkeypatch):
    monkeypatch.setattr("lmloom_data.splits._LARGE_FILE", 3000)
    whole = shards(*range(1, 400), lines=10)
    assert 5 < len(tokens(Noting()).shards) < 50
    noted()
    shards(0, lines=10)
    assert tokens(Noting())[:].tolist() == expected()
    assert len(noted()[0]) < len(whole) / 4


def test_workers_give_the_ids_of_one_process_and_their_warnings(small_pieces, monkeypatch):
    monkeypatch.setattr("lmloom_data.workers._cores", lambda: 2)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as a user's script is
    text = shards(1, 2, lines=5000)
    Path("corpus/last.txt").write_text("warn")
    with pytest.warns(UserWarning, match="as asked"):
        found = tokens(Noting())
    assert found[:].tolist() == expected()
    assert len(found.shards) > 4
    assert found.totals["words"] == len(text.split()) + 1 + 3
    assert os.getpid() not in noted()[1]


def test_a_tokenizer_that_cannot_be_sent_works_here(small_pieces, monkeypatch):
    class Rooted(Noting):
        def __reduce__(self):
            raise TypeError

    monkeypatch.setattr("lmloom_data.workers._cores", lambda: 2)
    shards(1, lines=5000)
    assert tokens(Rooted())[:].tolist() == expected()


SLOW = """
import sys, time, os, attrs, lmloom
from lmloom_data import cache, workers

class Slow(lmloom.get("tokenizer", "byte")):
    def tokenize_many(self, texts):
        time.sleep(0.15)
        with open("log", "a") as log:
            print(os.getpid(), file=log)
        return super().tokenize_many(texts)

cache.PIECE, workers._cores = 10, lambda: int(sys.argv[1])
data = lmloom.get("data", "text")(train="corpus", validation=0)
corpus = lmloom.get("corpus", "files")().open(data, lmloom.Console(False), training=True)
job = corpus.train.portions[""].job(Slow())
open(f"ready.{os.getpid()}", "w").close()
while not os.path.exists("go"):
    time.sleep(0.01)
print(cache.cached(job, corpus.console)[:].tolist())
"""


def started(count, cores):
    command = [sys.executable, "-c", SLOW, str(cores)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    while not all(Path(f"ready.{each.pid}").exists() for each in processes):
        assert all(each.poll() is None for each in processes)
        time.sleep(0.02)
    Path("go").touch()
    return processes


@pytest.mark.slow
def test_processes_share_the_shards_and_make_good_one_that_is_killed():
    shards(*range(16))
    victim, survivor = started(2, cores=1)
    while not Path("log").exists() or Path("log").read_text().split().count(str(victim.pid)) < 2:
        time.sleep(0.02)
    victim.kill()
    victim.communicate()
    assert json.loads(survivor.communicate(timeout=60)[0]) == expected()
    done = Path("log").read_text().split()
    assert 16 <= len(done) <= 17
    assert set(done) == {str(victim.pid), str(survivor.pid)}


@pytest.mark.slow
def test_a_killed_run_leaves_no_worker_and_loses_no_finished_shard():
    shards(*range(16))
    (first,) = started(1, cores=2)
    while len(list(Path("cache/tokens").glob("*.npz"))) < 6:
        time.sleep(0.02)
    children = psutil.Process(first.pid).children()
    first.kill()
    first.communicate(timeout=30)  # Its workers hold the pipe open.
    assert len(children) >= 2
    Path("log").unlink()
    assert json.loads(started(1, cores=2)[0].communicate(timeout=60)[0]) == expected()
    assert len(Path("log").read_text().split()) <= 10


def test_a_cached_corpus_is_not_read_again_but_its_warning_is_given(monkeypatch):
    monkeypatch.setattr("lmloom_data.cache._COARSEST_CLOCK", 0)
    monkeypatch.setattr("lmloom_data.cache._SMALL", 0)
    monkeypatch.setattr("lmloom_data.splits._SAMPLE_BYTES", 2000)
    shards(1, 2, lines=400)
    read_file = Text.read_file
    monkeypatch.setattr(
        Text, "read_file", lambda *given: warnings.warn("noted", stacklevel=1) or read_file(*given)
    )
    data = {"train": "corpus", "documents": "line"}
    with pytest.warns(UserWarning, match="noted"):
        first = train(tiny(data=data, tokenizer=new_bpe()), "first")
    monkeypatch.setattr(lmloom.Source, "_open", lambda *_: pytest.fail("a file was opened"))
    with pytest.warns(UserWarning, match="noted") as caught:
        second = train(tiny(data=data, tokenizer=new_bpe()), "second")
    assert any("noted" in str(each.message) for each in caught)
    assert_same_checkpoints("first", "second")
    with pytest.warns(UserWarning, match="noted"):
        assert second.evaluate() == first.summary["validation"]


def test_a_reader_with_a_read_of_its_own_gets_all_of_its_files():
    class Unique(Text):
        def read(self, sources):
            return iter(dict.fromkeys(super().read(sources)))

    Path("a.txt").write_text("one\ntwo\n")
    Path("b.txt").write_text("two\nsix\n")
    split = find_split(Unique(train="*.txt", documents="line", validation=0.2), "validation")
    assert [chunk.text for chunk in split.chunks()] == ["six"]


@pytest.mark.parametrize("suffix", [".bin", ".npz", ".json"])
def test_damage_to_any_file_is_made_good(suffix):
    shards(1, 2)
    tokens(Noting())
    path = next(Path("cache/tokens").glob(f"*{suffix}"))
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2 if suffix != ".npz" else 200] ^= 1
    time.sleep(0.02)
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = tokens(Noting())
    assert found[:].tolist() == expected()
    assert found.frequencies(257).tolist() == np.bincount(expected()).tolist()
    assert len(caught) == (suffix != ".json")


def test_the_command_shows_the_cache_and_prunes_what_is_old_or_too_much(cli):
    shards(1, 2, lines=2000)
    old = len(tokens(Noting()))
    for index in Path("cache/tokens").glob("*.json"):
        os.utime(index, (0, time.time() - 9 * 86_400))
    shards(3, lines=2000)
    new = len(tokens(Noting()))
    (unused := Path("cache/tokens/0123.bin")).write_bytes(bytes(100))

    def left(*options):
        return [each["tokens"] for each in cli("cache", *options, "--json")[0]["splits"]]

    assert f"{new:,}" in cli("cache")
    assert left() == left("--prune", "--keep-days=10") == [new, old]
    assert not unused.exists()
    assert left("--prune", "--keep-days=8") == left("--prune", "--keep-gb=0.001") == [new]
    noted()
    held = tokens(Noting())
    assert not noted()[0]  # The shards that the two had in common have stayed.
    assert left("--prune") == [new]
    assert held[:].tolist() == expected()
    del held
    assert left("--prune", "--keep-gb=0.00001") == []
    assert not list(Path("cache/tokens").iterdir())
    assert "go with --prune" in cli("cache", "--keep-days=1", status=2)


@given(st.lists(st.integers(), max_size=30), st.integers(1, 7), st.data())
def test_a_spool_is_its_list(items, block, data):
    stored, span = cache.Spool(iter(items), block), data.draw(st.slices(len(items)))
    assert (list(stored), len(stored), stored[span]) == (items, len(items), items[span])


def preferences():
    draw = random.Random(0).randrange
    rows = (
        {"prompt": "a" * draw(1, 9), "chosen": "b" * draw(1, 30), "rejected": "c"}
        for _ in range(90)
    )
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("kind", ["table", slow("preferences")])
def test_examples_on_disk_train_as_those_in_memory(kind, small_pieces, monkeypatch):
    Path("rows").write_text(reviews(200) if kind == "table" else preferences())
    train(tiny(), "base")
    data = {"type": kind, "train": "rows", "validation": 0.3, "held_out_from": "shuffled"}
    data["too_long"] = "cut" if kind == "preferences" else "refuse"
    spec = {"model": {"from": "base"}, "data": data, "train": {"steps": 4, "batch_size": 4}}
    cached = set(Path("cache/tokens").glob("*.json"))
    first = train(spec, "memory")
    assert set(Path("cache/tokens").glob("*.json")) == cached
    monkeypatch.setattr(cache, "IN_MEMORY", 5)
    monkeypatch.setattr("lmloom_data.workers._cores", lambda: 1)
    second = train(spec, "disk")
    assert len(set(Path("cache/tokens").glob("*.json")) - cached) == 2
    assert_same_weights(first, second)
    assert first.summary == second.summary
