"""The data parts on the plugin page, which know only the public names."""

import re
from pathlib import Path

import attrs
import pytest

import lmloom
from support import ENCODERS, assert_same_checkpoints, interrupt, slow, tiny, train
from unique import corpus_of, prose, write


@pytest.fixture
def spec(repository):
    """The page's spec, over small letters at first and capitals later."""
    page = (repository / "docs/plugins/data.md").read_text(encoding="utf-8")
    code, tables = (re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("python", "toml"))
    assert re.findall(r"lmloom_data\.\w+", "".join(code)) == ["lmloom_data.MixedData"]
    write("mine.py", "\n\n".join(code))
    write("registry.toml", '[plugins.mine]\nmodule = "mine.py"')
    write("input.txt", prose(100))
    write("other.txt", prose(100, seed=1).upper().replace("\n", "\n%\n"))
    others = {key: table for key, table in tiny().items() if key != "data"}
    return others | {"extends": write("model.toml", tables[0])}


def test_its_weights_change_over_the_run(spec):
    resolved = lmloom.build(spec).spec
    batches = map(corpus_of(resolved.data).training_set(resolved).batches(4, 100), range(100))
    late = [bytes(batch.targets[batch.targets < 256].tolist()).isupper() for batch in batches]
    assert sum(late[:25]) < 8 < 17 < sum(late[75:])
    assert [*lmloom.check(spec)["sources"]] == ["early", "late"]
    assert {outcome.state for outcome in lmloom.testing.law_outcomes("mine")} == {"passed"}


@pytest.mark.parametrize("encoder", [slow("transformer"), "lstm"])
def test_it_validates_loads_and_resumes_exactly_after_its_files_have_moved(spec, encoder):
    spec["encoder"] = ENCODERS[encoder]
    figures = train(spec, "unbroken").summary["validation"]
    assert [*figures["by_source"]] == ["early", "late"]
    assert lmloom.load("unbroken").evaluate() == figures
    interrupt(spec, "broken", at=3)
    with pytest.raises(lmloom.LmloomError, match=r'data\.late\.mark was "%" and is now "\*"'):
        train({}, "broken", overrides={"data.late.mark": "*"}, resume=True)
    Path("other.txt").rename("moved.txt")
    train({}, "broken", overrides={"data.late.train": "moved.txt"}, resume=True)
    assert_same_checkpoints("unbroken", "broken")


def test_one_source_does_not_train_on_what_the_other_holds_out(spec):
    held_out = write("held.txt", prose(100)[:2400])
    model = train(spec, overrides={"data.late.validation": held_out, "data.early.validation": 0})
    assert "trained_on" not in model.evaluate(held_out)
    assert model.evaluate("input.txt")["trained_on"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("data.validation", 0.2, "unknown key"), ("data.late.pack", True, "for the whole mixture")],
)
def test_no_option_is_ignored(spec, key, value, message):
    with pytest.raises(lmloom.SpecError, match=message):
        lmloom.check(spec, overrides={key: value})


def test_the_corpus_with_no_files_trains_and_is_evaluated(spec):
    names = {}
    exec(Path("mine.py").read_text(), names)
    spec = tiny(model={"context": 32}) | {"data": names["Reversals"](size=40)}
    figures = train(spec, "run").summary["validation"]
    assert figures["examples"] == 4
    assert lmloom.load("run", parts=[names["Reversals"]]).evaluate() == figures
    assert lmloom.check(spec)["parameters"] > 0


def test_packed_batches_that_have_lost_their_documents_are_refused():
    class Bare(lmloom.Loader):
        def build(self, dataset, rows, steps, seed):
            return lambda step: attrs.evolve(dataset.batch([0] * rows), documents=None)

    with pytest.raises(lmloom.LmloomError, match="no `documents`"):
        train(tiny(loader=Bare()), overrides={"data.pack": True})


def test_joined_batches_are_padded_and_keep_all_that_their_rows_have():
    rows, prefixes = [[1, 2, 3], [4, 5, 6, 7, 8]], [1, 2]
    short, long = (lmloom.Batch.from_rows(rows[i : i + 1], prefixes[i : i + 1]) for i in (0, 1))
    joined, whole = lmloom.Batch.join([short, long]), lmloom.Batch.from_rows(rows, prefixes)
    for name in ("targets", "real", "scored", "prefix"):
        assert getattr(joined, name).equal(getattr(whole, name))
    with pytest.raises(lmloom.LmloomError, match="the same prefix, documents"):
        lmloom.Batch.join([short, attrs.evolve(long, documents=long.ids)])


def test_a_reader_that_also_has_read_file_works():
    class PerFile(lmloom.Data):
        def read(self, sources):
            return (document for source in sources for document in self.read_file(source))

        def read_file(self, source):
            yield source.blocks()

    model = train(tiny() | {"data": PerFile(train=write("a.txt", prose(50)))})
    assert model.summary["validation"]["bytes"] == 240


def test_without_the_data_plugin_a_model_scores_and_a_reader_names_what_is_missing():
    class Whole(lmloom.Data):
        def read(self, sources):
            return (source.blocks() for source in sources)

    write("registry.toml", "[plugins.data]\nenabled = false")
    model = lmloom.build({"tokenizer": "byte"})
    assert model.score("abc").tokens == 4
    with pytest.raises(lmloom.LmloomError, match="needs the plugin lmloom-data"):
        model.evaluate({"text": "abc"})
    with pytest.raises(lmloom.LmloomError, match="needs the plugin lmloom-data"):
        lmloom.check(tiny() | {"data": Whole(train={"text": "abc"})})
