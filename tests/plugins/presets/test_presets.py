import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom_presets.presets import Default
from support import scrambled, sentences, tiny, train, unigram_loss
from tasks import task


def choices(size, given=None):
    corpus = lmloom.Statistics(bytes=size, characters=size, documents=1)
    return Default().fill(corpus, {"data": {}} | (given or {}))


def test_a_smaller_corpus_gets_less_of_everything_but_dropout():
    small, large = choices(20_000), choices(2_000_000)
    for table, key in [("tokenizer", "vocab_size"), ("encoder", "width"), ("train", "steps")]:
        assert small[table][key] < large[table][key]
    assert small["regularizer"][0]["rate"] > large["regularizer"][0]["rate"] == 0


def test_a_huge_corpus_gets_the_same_minute_and_a_bounded_validation_split():
    huge = choices(10**10)
    assert huge["train"] == choices(2_000_000)["train"]
    assert huge["data"]["validation"] * 10**10 == pytest.approx(200_000)


def test_the_choices_fit_what_was_given():
    steps = [choices(10**6, {"train": {"batch_size": n}})["train"]["steps"] for n in (16, 32)]
    assert steps[1] == pytest.approx(steps[0] / 2, abs=1)
    assert choices(10**6, {"train": {"epochs": 20}})["regularizer"][0]["rate"] > 0
    spec = lmloom.check(tiny() | {"encoder": {"heads": 5}})["spec"]
    assert spec["encoder"]["width"] == 70


JUNK = st.none() | st.text(max_size=2) | st.integers() | st.floats() | st.lists(st.integers())
TABLES = st.dictionaries(
    st.sampled_from(["steps", "epochs", "heads", "context", "batch_size"]), JUNK
)


@given(
    st.integers(1, 10**13),
    st.dictionaries(st.sampled_from(["train", "model", "encoder"]), TABLES | JUNK),
)
def test_an_unchecked_spec_does_not_upset_it(size, tables):
    assert choices(size, tables)["train"]["steps"] >= 50


def test_short_examples_get_more_rows_than_full_windows():
    corpus = lmloom.Statistics(bytes=100_000, characters=100_000, documents=3000)
    examples, stream = (Default().fill(corpus, {"data": {"stream": s}}) for s in (False, True))
    rows = [each["train"]["steps"] * each["train"]["batch_size"] for each in (examples, stream)]
    assert rows[0] > 3 * rows[1]


@pytest.mark.parametrize("preset", ["default", "llama"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_parts_and_rates_are_the_same_with_a_budget_and_without(preset, optimizer):
    given, made = {"data": {}, "optimizer": {"type": optimizer}}, lmloom.get("preset", preset)()
    plain, planned = made.fill(LARGE, given), made.plan(LARGE, given, lmloom.Budget(flops=4e12))
    assert plain | {"train": None} == planned | {"train": None}


@pytest.mark.parametrize(
    "encoder", [{"type": "lstm"}, {"positions": "learned"}, {"width": 64, "layers": 3}]
)
def test_another_encoder_gets_the_same_embedding_tokens_and_batches(encoder):
    usual, other = choices(10**8), choices(10**8, {"encoder": encoder})
    assert usual["model"]["embedding"]["reach"] > 0
    assert all(usual[table] == other[table] for table in ("model", "tokenizer", "train"))


@pytest.mark.parametrize(
    ("size", "given", "rows", "reach"),
    [
        (10**8, {}, 2**18, 8192),
        (10**5, {}, 0, 8192),  # It would learn so short a text by heart.
        (10**6, {"train": {"epochs": 5}}, 0, 8192),
        (10**8, {"data": {"pack": True}}, 2**18, 0),
        (10**8, {"model": {"embedding": {"order": 2}}}, 2**18, 8192),
        (10**8, {"model": {"embedding": "learned"}}, None, None),
        (10**8, {"train": {"steps": 20}}, None, None),
        (10**8, {"encoder": {"width": 512}}, 2**17, 8192),
        (10**8, {"encoder": {"width": 512}, "train": {"steps": 10**5}}, None, None),
        (10**8, {"objective": {"type": "mlm"}}, None, None),
    ],
)
def test_what_it_looks_up_goes_by_the_corpus_and_the_spec(size, given, rows, reach):
    embedding = choices(size, given)["model"].get("embedding", {})
    assert (embedding.get("rows"), embedding.get("reach")) == (rows, reach)


def test_a_trial_has_the_table_and_does_not_copy():
    budget = lmloom.Budget(flops=1e12, for_trial=True)
    embedding = Default().plan(LARGE, {"data": {}}, budget)["model"]["embedding"]
    assert embedding["rows"] > 0 == embedding["reach"]


def test_its_dropout_can_be_overridden_whatever_the_corpus():
    spec = {"data": {"train": {"text": "some text " * 30}}, "tokenizer": "byte"}
    checked = lmloom.check(spec, overrides={"regularizer[0].rate": 0.3})
    assert checked["spec"]["regularizer"][0]["rate"] == 0.3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:BPE ran out")
@pytest.mark.parametrize("preset", [part["name"] for part in lmloom.list_parts("preset")])
def test_every_preset_learns_from_data_alone(preset):
    Path("input.txt").write_text(sentences(300))
    model = train(lmloom.init(data="input.txt", preset=preset))
    figures, unigram = (
        model.summary["validation"],
        unigram_loss(model.tokenizer.encode(sentences(300))),
    )
    assert math.log(figures.get("epsilon_perplexity") or math.exp(figures["loss"])) < 0.8 * unigram


class Ranking(lmloom.Objective):
    answers = 2

    def loss(self, model, batch):
        raise NotImplementedError


class Thrifty(lmloom.Adapter):
    lr_factor = 10
    implies = {"train": {"pass_tokens": 512, "weights": "auto"}}  # noqa: RUF012

    def apply(self, model):
        pass


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"objective": Ranking, "train": {"precision": "float32"}}),
        ({"adapter": ["lora"]}, {"adapter": [Thrifty()]}),
    ],
)
def test_an_outsiders_part_gets_what_ours_gets_by_declaring_the_same(ours, theirs):
    scrambled(tiny()).save("base")
    spec = {"data": task("preferences")["data"], "model": {"from": "base"}}
    expected, found = (lmloom.check(spec | tables)["spec"] for tables in (ours, theirs))
    assert (found["optimizer"], found["train"]) == (expected["optimizer"], expected["train"])


def test_a_part_inside_another_implies_tables_which_yield_to_the_users():
    class Careful(lmloom.get("feed_forward", "mlp")):
        implies = {"train": {"clip": 0.5, "batch_size": 2}}  # noqa: RUF012

    options = lmloom.build(tiny(encoder={"feed_forward": Careful})).spec.train
    assert (options.clip, options.batch_size) == (0.5, 4)


HYBRID = ["gated-deltanet", "gated-deltanet", "gated-deltanet", "multi-head"]
LARGE = lmloom.Statistics(bytes=10**11, characters=10**11, documents=1)


@pytest.mark.parametrize("flops", ["1e12", "1e14", "1e16", "1e18"])
@pytest.mark.parametrize("lists", [{"attention": HYBRID}, {"feed_forward": ["mlp"] * 5}])
def test_a_budget_buys_whole_rounds_of_a_list_with_about_as_many_weights(flops, lists):
    budget, (parts,) = lmloom.Budget.parse(f"{flops} FLOPs"), lists.values()
    tables = Default().plan(LARGE, {"encoder": {"type": "transformer"}}, budget)
    planned = Default().plan(LARGE, {"encoder": lists}, budget)["encoder"]
    plain, varied = tables["encoder"], Default().vary(tables, {"encoder": lists})["encoder"]
    for shape in (planned, varied):
        assert shape["layers"] % len(parts) == 0
        ratio = shape["layers"] * shape["width"] ** 2 / (plain["layers"] * plain["width"] ** 2)
        assert 0.7 < ratio < 1.45


@pytest.mark.parametrize("length", [{"steps": 2}, {"budget": "2e9 FLOPs"}])
@pytest.mark.parametrize("is_variant", [False, True])
def test_a_hybrid_with_experts_needs_no_layers_and_gets_no_option_of_mlp(length, is_variant):
    encoder = {"type": "transformer", "attention": HYBRID, "feed_forward": {"type": "moe"}}
    spec, change = {"data": tiny()["data"], "train": length}, {"encoder": encoder}
    found = lmloom.check(spec, variant=change) if is_variant else lmloom.check(spec | change)
    assert found["spec"]["encoder"]["layers"] == 4
    own = lmloom.get("feed_forward", "moe")().expansion
    assert found["spec"]["encoder"]["feed_forward"]["expansion"] == own


def test_llama_keeps_its_options_for_the_parts_that_they_belong_to():
    encoder = {
        "attention": [{"type": "short-conv"}, {"window": 4}],
        "feed_forward": {"type": "moe"},
    }
    spec = {"preset": "llama", "data": tiny()["data"], "encoder": encoder}
    found = lmloom.check(spec)["spec"]["encoder"]
    assert found["attention"][1]["qk_norm"] is False
    assert found["feed_forward"]["expansion"] == lmloom.get("feed_forward", "moe")().expansion


def test_a_task_gets_a_causal_model_if_its_attention_cannot_look_ahead():
    given = {"task": {}, "head": {"type": "classifier"}}
    assert choices(10**5, given)["encoder"]["direction"] == "bidirectional"
    given["encoder"] = {"attention": HYBRID}
    assert choices(10**5, given)["encoder"]["direction"] == "causal"


def test_without_a_preset_the_layers_hold_each_list_in_full():
    transformer = lmloom.get("encoder", "transformer")
    assert transformer().layers == transformer(attention=["multi-head"]).layers == 2
    assert transformer(attention=HYBRID, positions=["rotary"] * 3).layers == 12


@pytest.mark.parametrize(
    ("tables", "decays"),
    [
        ({"train": {"steps": 1000}}, True),
        ({"train": {"steps": 100}}, False),
        ({"train": {"steps": 1000}, "objective": "mlm"}, False),
    ],
)
def test_repeated_text_gets_weight_decay_unless_the_run_is_short_or_masked(tables, decays):
    data = {"train": {"text": sentences(500)}}
    spec = lmloom.check({"data": data, "tokenizer": "byte", **tables})["spec"]
    assert (spec["optimizer"]["weight_decay"] > 0) == decays
