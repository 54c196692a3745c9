"""Examples that are longer than the context: whole, in windows, dropped, cut or refused."""

import itertools
import json
from pathlib import Path

import attrs
import pytest
import tomli_w
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from chats import said
from lmloom import Conversation, Example
from support import LINES, assert_same_weights, scrambled, tiny, train

E = 256  # BOS and EOS
BOTH_WAYS = {"type": "transformer", "width": 16, "direction": "bidirectional", "segments": 2}
SHORT, LONG = {"source": "ab", "target": "c"}, {"source": "abcdefgh", "target": "x" * 20}


def spec_for(kind, records, context=16, data=None, **tables):
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    own = {"type": kind, "train": "a.jsonl", "validation": 0, **(data or {})}
    return tiny(data=own, model={"context": context, "bias": False, "end_prompt": False}, **tables)


def chat_model(context, **data):
    return scrambled(spec_for("chat", [{"messages": said("a", "b")}], context, data))


def classifier(context=8, data=None, **tables):
    records = [{"text": "a", "label": "1"}, {"text": "b", "label": "2"}]
    return scrambled(spec_for("table", records, context, data, encoder=BOTH_WAYS, **tables))


def texts(batch):
    rows = (ids[real].tolist() for ids, real in zip(batch.ids, batch.real_mask, strict=True))
    return ["".join("|" if symbol == E else chr(symbol) for symbol in row) for row in rows]


@pytest.mark.parametrize("setting", ["model.context", "data.max_length", "train.window"])
def test_what_cannot_be_whole_is_refused_with_its_place_and_the_setting(setting):
    spec = spec_for("pairs", [SHORT, LONG, SHORT, LONG | {"target": "x" * 30}], context=64)
    with pytest.raises(lmloom.LmloomError) as refusal:
        train(spec, overrides={setting: 12})
    assert str(refusal.value).partition("a.jsonl")[2] == (
        f", line 2: this example has 29 tokens, and {setting} leaves room for 12.\n"
        "  Too long: 2 of 4 examples. The longest has 39 tokens.\n"
        f'  Raise {setting}, or set data.too_long to "drop" or "cut".'
    )


def test_max_length_leaves_the_model_alone_and_dropping_trains_on_the_rest():
    data = {"max_length": 8, "too_long": "drop"}
    dropping = train(spec_for("pairs", [LONG, SHORT, LONG], 64, data))
    without = train(spec_for("pairs", [SHORT], 64))
    assert dropping.spec.model.context == 64
    assert_same_weights(dropping, without)
    with pytest.raises(lmloom.LmloomError, match='"drop" leaves none'):
        train(spec_for("pairs", [LONG], 64, data))


def test_held_out_figures_count_what_was_dropped_or_cut():
    model = scrambled(spec_for("pairs", [SHORT], task={"max_tokens": 2}))
    with pytest.raises(lmloom.LmloomError, match="1 of 2 examples"):
        model.evaluate([SHORT, LONG])
    dropped = model.evaluate([SHORT, LONG], overrides={"data.too_long": "drop"})
    assert dropped == model.evaluate([SHORT]) | {"dropped_examples": 1}
    cut = model.evaluate([SHORT, LONG], overrides={"data.too_long": "cut"})
    assert (cut["examples"], cut["cut_examples"], cut["tokens"]) == (2, 1, 2 + 8)
    assert model.spec.data.too_long == "refuse"
    with pytest.raises(lmloom.LmloomError, match="29 tokens"):
        model.answer_log_probs([Example(*LONG.values())])


def test_a_cut_answer_keeps_its_whole_prompt_and_is_not_taught_to_stop():
    model = scrambled(spec_for("pairs", [SHORT], 8, {"too_long": "cut"}))
    batch = model.batch([Example("abc", "uvwxyz"), Example("abcdefgh", "x")])
    assert texts(batch) == ["|abcuvwx"]
    assert batch.pick(batch.targets).tolist() == [*b"uvwxy"]


@pytest.mark.parametrize(
    ("objective", "rows"), [("dpo", ["|qaaaaaa", "|qb"]), ("reward", ["|q|aaaa|", "|q|b|"])]
)
def test_a_cut_never_makes_two_answers_one(objective, rows):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    model = scrambled(spec_for("preferences", [pair], 8, {"too_long": "cut"}, objective=objective))
    alike, apart = (Example("q", ("a" * 9, other)) for other in ("a" * 8 + "b", "b"))
    assert texts(model.batch([alike, apart])) == rows


@pytest.mark.parametrize("too_long", ["drop", "cut"])
def test_dpo_starts_at_ln_2_whatever_becomes_of_long_pairs(too_long):
    scrambled(tiny(model={"context": 32})).save("base")
    pairs = [{"prompt": "q", "chosen": "a" * size, "rejected": "b"} for size in (20, 2)]
    data = spec_for("preferences", pairs, data={"max_length": 8, "too_long": too_long})["data"]
    model = lmloom.build({"model": {"from": "base"}, "data": data})
    assert model.evaluate("a.jsonl")["loss"] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.parametrize(("context", "rounds"), [(46, 2), (45, 1), (23, 1)])
def test_a_conversation_is_cut_after_its_last_whole_answer(context, rounds):
    messages, model = said("q", "aa", "r", "bb", "s", "cc"), chat_model(context, too_long="cut")
    batch = model.batch([Conversation.of(messages), Conversation.of(said("q" * 50, "a"))])
    assert texts(batch) == texts(chat_model(99).batch([Conversation.of(messages[: 2 * rounds])]))
    assert batch.pick(batch.targets).tolist() == [*b"aa", E, *b"bb", E][: 3 * rounds]


def test_rival_answers_keep_their_question_and_the_system_message():
    system, answers = [{"role": "system", "content": "S"}], [said("", a)[1:] for a in "xy"]
    talk = Conversation.of(system + said("old" * 9, "gone", "new"), answers)
    assert texts(chat_model(50, too_long="cut").batch([talk])) == [
        f"|System:\nS\n\nUser:\nnew\n\nAssistant:\n{answer}" for answer in "xy"
    ]


@pytest.mark.parametrize("reads", ["mean", "first", "last"])
def test_a_long_text_has_the_mean_logits_of_its_windows(reads):
    model = classifier(head={"reads": reads})
    short, whole = model.label_logits([Example("z"), Example("abcdefghijklmno")])
    windows = model.label_logits([Example(text) for text in ("abcde", "fghij", "klmno")])
    torch.testing.assert_close(whole, sum(windows) / 3)
    torch.testing.assert_close(short, model.label_logits([Example("z")])[0])
    loss = model(model.batch([Example("abcdefghijklmno", "2")]))
    assert (loss.total.item(), loss.terms) == (pytest.approx(-whole.log_softmax(1)[0, 1].item()), 1)
    loss.total.backward()
    assert model.embedding.weight.grad[[*b"aho"]].any(1).all()


def test_each_window_of_a_pair_has_the_shorter_text():
    model = classifier()
    (whole,) = model.label_logits([Example(("abcdefgh", "z"))])
    windows = model.label_logits([Example((text, "z")) for text in ("abcd", "efgh")])
    torch.testing.assert_close(whole, sum(windows) / 2)


def test_a_classifier_learns_from_the_end_of_a_long_text_with_its_default_settings():
    records = [{"text": "." * (20 + n % 7) + "ab"[n % 2], "label": "xy"[n % 2]} for n in range(16)]
    spec = spec_for("table", records, 8, encoder=BOTH_WAYS, train={"steps": 30})
    model = train(spec)
    assert [x["label"] for x in model.predict(["." * 23 + "a", "." * 23 + "b"])] == ["x", "y"]


def test_a_classifier_cuts_or_drops_only_if_asked():
    model = classifier()
    assert model.predict("abcdefghij", too_long="cut") == model.predict("abcdef")
    assert model.predict("abcdefghij", too_long="drop") == model.predict("abcdefghij")
    assert model.predict("abcdefghij") != model.predict("abcdef")


@attrs.frozen(kw_only=True)
class Backwards(lmloom.Head):
    """It keeps what fits, and does not say that it has cut anything."""

    def targets(self, example):
        return [float(target) for target in example.targets]

    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets) ** 2

    def rows(self, example, ids, framing):
        row = ids[0][::-1][: framing.context]
        yield lmloom.Row(row, [0], self.targets(example) or [-1], len(row))


def test_a_head_that_cuts_in_silence_gets_windows_too():
    model = scrambled(tiny(data=None, encoder=BOTH_WAYS, head=Backwards(), model={"context": 4}))
    whole, *windows = model.label_logits([Example(t) for t in ("abcdefgh", "abcd", "efgh")])
    torch.testing.assert_close(whole, sum(windows) / 2)


class Recorded(lmloom.get("objective", "mle")):
    seen = []  # noqa: RUF012

    def loss(self, model, batch):
        rows = zip(batch.pick(batch.ids).tolist(), batch.pick(batch.targets).tolist(), strict=True)
        self.seen.extend(rows if model.training else ())
        return super().loss(model, batch)


@pytest.mark.parametrize(
    ("too_long", "kept"), [("refuse", "|ab|cdefghijk|"), ("cut", "|ab|cdef"), ("drop", "|ab|")]
)
def test_a_long_document_is_split_unless_the_spec_says_otherwise(too_long, kept):
    data = LINES | {"validation": 0, "max_length": 4, "too_long": too_long}
    spec = tiny("ab\ncdefghijk\n", data=data, objective=Recorded())
    Recorded.seen.clear()
    train(spec, overrides={"train.epochs": 1, "train.batch_size": 1})
    ids = [E if letter == "|" else ord(letter) for letter in kept]
    assert set(Recorded.seen) == set(itertools.pairwise(ids))
    assert lmloom.check(spec)["data"]["train"]["tokens"] == len(kept) - 1


def test_max_length_caps_the_windows_of_a_stream_and_too_long_is_refused_there():
    assert train(tiny(data={"max_length": 5})).summary["tokens"] == 6 * 4 * 5
    with pytest.raises(lmloom.LmloomError, match=r"too_long.*no text of a stream"):
        lmloom.check(tiny(data={"too_long": "drop"}))


@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_a_prompt_needs_room_for_its_answer(kind):
    asked = set()

    def reward(prompts, answers):
        asked.update(prompts)
        return [0.0] * len(answers)

    records = [{"source": prompt, "target": "x" * 30} for prompt in ("ab", "cdefghijklmnopq")]
    data = LINES | {"field": "source"} if kind == "text" else {}
    objective = {"type": "ppo", "reward": reward, "max_tokens": 6, "minibatches": 1}
    spec = spec_for(kind, records, 16, data, objective=objective, train={"steps": 1})
    with pytest.raises(lmloom.LmloomError, match=r"16 tokens, and model.context .* room for 10"):
        train(spec)
    figures = train(spec, overrides={"data.too_long": "drop"}).evaluate("a.jsonl")
    assert (asked, figures["dropped_examples"]) == ({"ab"}, 1)
    figures = train(spec, overrides={"data.too_long": "cut"}).evaluate("a.jsonl")
    assert (asked, figures["cut_examples"]) == ({"ab", "ijklmnopq"}, 1)


def test_a_reward_model_that_cannot_read_the_answers_is_refused_before_training():
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    scrambled(spec_for("preferences", [pair], 12, objective="reward")).save("judge")
    objective = {"type": "ppo", "reward": "judge", "max_tokens": 6}
    data, model = LINES | {"validation": 0}, {"context": 32, "bias": False}
    with pytest.raises(lmloom.LmloomError, match=r"(?s)objective.reward.*17 tokens.*room for 12"):
        lmloom.check(tiny("ab\nabcdefgh\n", data=data, model=model, objective=objective))


def test_a_translator_refuses_a_long_source_and_marks_an_answer_that_was_cut():
    model = scrambled(spec_for("pairs", [SHORT], 8))
    with pytest.raises(lmloom.LmloomError, match=r"(?s)no room for an answer.*1 of 2.*8 tokens"):
        model.predict(["ab", "abcdefgh"])
    assert model.predict("abcdefgh", too_long="cut", max_tokens=2, beam=1)["cut"]
    assert model.evaluate([SHORT], overrides={"task.max_tokens": 1})["cut_answers"] == 1


@pytest.mark.parametrize("kind", ["chat", "pairs"])
def test_the_presets_context_holds_every_example_and_its_passes_stay_small(kind):
    answers = ["b", "".join(chr(0x4E00 + n * 7 % 5000) for n in range(2500))]
    records = [
        {"messages": said("a", answer)} if kind == "chat" else {"source": "a", "target": answer}
        for answer in answers
    ]
    report = lmloom.check({"data": spec_for(kind, records)["data"], "tokenizer": "byte"})
    assert report["data"]["train"]["targets"] == 2 + 7501
    assert report["spec"]["model"]["context"] == 8192
    options = report["spec"]["train"]
    assert (options["batch_size"], options["accumulate"]) == (8, 1 if kind == "chat" else 4)


class Noted(lmloom.get("data", "chat")):
    def ignored_fields(self, sources):
        return {"note"}


def test_check_counts_the_whole_file():
    talks = [said("q", "aa"), said("q", "aa", "r", "b" * 40), said("q" * 50, "a")]
    spec = spec_for(Noted, [{"messages": talk} for talk in talks], 30, {"too_long": "cut"})
    report = lmloom.check(spec)
    assert report["ignored_fields"] == ["note"]
    assert report["data"] == {
        "train": {
            "records": 2,
            "turns": 4,
            "tokens": 2 * len("|User:\nq\n\nAssistant:\naa"),
            "targets": 6,
            "dropped_examples": 1,
            "cut_examples": 1,
        }
    }


def test_check_prints_the_counts(cli):
    spec = spec_for("pairs", [SHORT, LONG], data={"too_long": "drop"})
    Path("model.toml").write_text(tomli_w.dumps(spec))
    printed = cli("check", "model.toml")
    assert "# data.train: 1 record, 4 tokens, 2 targets. Too long: 1 dropped.\n" in printed


@pytest.fixture(scope="module")
def judge():
    encoder, head = BOTH_WAYS, {"type": "labels", "labels": ["x", "y"]}
    return scrambled(
        {
            "tokenizer": "byte",
            "model": {"context": 9},
            "encoder": encoder,
            "head": head,
            "objective": "kl",
        }
    )


@given(st.lists(st.integers(0, 30), min_size=1, max_size=2))
def test_every_token_of_a_text_or_a_pair_is_in_some_window(judge, sizes):
    pair = [
        "".join(chr(32 + 40 * side + n) for n in range(size)) for side, size in enumerate(sizes)
    ]
    batch = judge.batch([Example(tuple(pair), "x")])
    assert set(batch.ids[0].tolist()) == {E, *"".join(pair).encode()}


@pytest.mark.parametrize(
    ("prompt", "answer", "kept"), [("abcdefgh", "xyz", "|efghxyz"), ("abc", "q" * 20, "|bcqqqqq")]
)
def test_truncating_cuts_token_by_token_as_stored_runs_did(prompt, answer, kept):
    spec = spec_for("pairs", [SHORT], 8, {"too_long": "truncate"}, train={"window": 4})
    assert texts(scrambled(spec).batch([Example(prompt, answer)])) == [kept]
