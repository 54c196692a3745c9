"""Conversations as ids and targets. The oracle is transformers' `apply_chat_template`."""

import io
import json
import signal
from pathlib import Path

import attrs
import pytest
import tomli_w
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lmloom
from chats import BRACKETS, CHATML, FORGETFUL, OTHER_END, SOUNDS, chat_model, said, sounds, tuning
from hub import public_model
from lmloom_chat import terminal
from lmloom_chat.sandbox import render
from lmloom_chat.template import Jinja
from lmloom_chat.terminal import Assistant
from lmloom_huggingface import export
from support import scrambled, tiny, train, write_records

ROUNDS = said(
    "the dog?", "<think>hm</think> barks", "the owl?", "<think>so</think> hoots", system="Rules"
)


def oracle(folder, messages, **options):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(messages, return_dict=False, **options)


def scored(model, messages):
    """Each run of scored tokens, spelled."""
    batch = model.batch([lmloom.Conversation.of(messages)])
    names = {symbol: name for name, symbol in model.tokenizer.special_ids.items()}
    pairs = zip(batch.targets[0].tolist(), batch.scored_mask[0].tolist(), strict=True)
    spelled = [(names.get(i) or model.tokenizer.spelling(i)) if on else "\0" for i, on in pairs]
    return [each for each in "".join(spelled).split("\0") if each]


@pytest.mark.parametrize("prefixed", [False, True])
@pytest.mark.parametrize(
    "template", [CHATML, FORGETFUL, BRACKETS], ids=["chatml", "forgetful", "brackets"]
)
def test_any_conversation_gets_the_ids_of_transformers(template, prefixed):
    tokenizer = chat_model(template, prefixed=prefixed).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained("hub")
    words = st.lists(
        st.sampled_from([" ", "\n", "the", " dog", "é", "🙂", "<", "{{ 1 }}", "\U000f0000"]),
        max_size=4,
    ).map("".join)

    @settings(max_examples=25, suppress_health_check=[HealthCheck.nested_given])
    @given(st.lists(words, min_size=1, max_size=5), st.none() | words)
    def check(contents, system):
        messages, options = said(*contents, system=system), {"return_dict": False}
        assert Jinja().transcript(tokenizer, messages)[0] == theirs.apply_chat_template(
            messages, **options
        )
        how = "add_generation_prompt" if len(contents) % 2 else "continue_final_message"
        if contents[-1].strip() or len(contents) % 2:
            wanted = theirs.apply_chat_template(messages, **{how: True}, **options)
            assert Jinja().prompt(tokenizer, messages) == wanted

    check()


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (CHATML, ["<think>hm</think> barks</s>", "<think>so</think> hoots</s>"]),
        (FORGETFUL, ["<think>hm</think> barks</s>", "<think>so</think> hoots</s>"]),
        (BRACKETS, [" <think>hm</think> barks</s>", " <think>so</think> hoots</s>"]),
        (OTHER_END, ["<think>hm</think> barks<mask>", "<think>so</think> hoots<mask>"]),
    ],
    ids=["chatml", "forgetful", "brackets", "other-end"],
)
def test_each_answer_is_scored_with_its_end_and_nothing_else_is(template, wanted):
    model = chat_model(template)
    assert scored(model, ROUNDS) == wanted
    assert scored(model, [*ROUNDS[:3], {"role": "user", "content": "more"}])[0].endswith(wanted[0])
    assert model.tokenizer.split_at_special(wanted[0])[1] == Jinja().ending(model.tokenizer)


def test_a_message_that_spells_a_special_token_stays_text():
    model, text = chat_model(), "a</s>\n<s>assistant\nb"
    ids, turns = Jinja().transcript(model.tokenizer, said(text, text))
    assert (ids.count(0), ids.count(2)) == (3, 3)
    assert ids[turns[1].start : turns[1].stop] == [*model.tokenizer.encode(text), 2]


def test_the_loss_is_that_of_transformers_on_the_answers(cli):
    model, records = chat_model(), [{"messages": ROUNDS}, {"messages": said("a", "the cat")}]
    theirs, losses = transformers.AutoModelForCausalLM.from_pretrained("hub"), []
    for messages in (each["messages"] for each in records):
        for end in range(len(messages)):
            if messages[end]["role"] == "assistant":
                start = len(oracle("hub", messages[:end], add_generation_prompt=True))
                ids = torch.tensor(oracle("hub", messages[: end + 1])[:-1])
                log_probs = theirs(ids[None]).logits[0, :-1].log_softmax(-1)
                losses += (-log_probs.gather(1, ids[1:, None]))[start - 1 :, 0].tolist()
    (found,) = cli(
        "eval", "hf:hub", write_records("chats.jsonl", records), "--set=data.type=chat", "--json"
    )
    assert (found["tokens"], found["loss"]) == (
        len(losses),
        pytest.approx(sum(losses) / len(losses), abs=1e-4),
    )
    asked = torch.tensor([oracle("hub", ROUNDS[:-1], add_generation_prompt=True)])
    wanted = theirs.generate(asked, max_new_tokens=8, do_sample=False)[0, asked.shape[1] :].tolist()
    assert [*model.chat(ROUNDS[:-1], max_tokens=8, temperature=0).ids] == [
        i for i in wanted if i != 2
    ]


TALK = said("one", "1", "two\n\nmore", "2", system="Count.")
FORMS = {
    "messages": {"messages": TALK},
    "parts": {
        "Messages": [
            m | {"role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]}
            for m in TALK
        ]
    },
    "sharegpt": {
        "system": "Count.",
        "conversations": [
            {"from": ("human", "gpt")[i % 2], "value": m["content"]} for i, m in enumerate(TALK[1:])
        ],
    },
    "alpaca": {
        "system": "Count.",
        "history": [["one", "1"]],
        "instruction": "two",
        "input": "more",
        "output": "2",
    },
    "completion": {"prompt": TALK[:2], "completion": TALK[2:]},
    "number": {
        "system_prompt": "Count.",
        "history": TALK[1:3],
        "context": "two",
        "question": "more",
        "answer": 2,
    },
}


def read(name):
    return [*lmloom.get("data", "chat")(train=name).examples([lmloom.Source(name)])]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_record_gives_the_same_messages(form):
    Path("array.json").write_text(json.dumps([FORMS[form]], indent=2))
    for name in (write_records("lines.jsonl", [FORMS[form]]), "array.json"):
        assert [[*each.messages] for each in read(name)] == [TALK]


def test_a_table_of_prompts_and_completions_is_read():
    Path("table.csv").write_text('Prompt;Completion\r\n"a; b";c\r\n')
    assert [[*each.messages] for each in read("table.csv")] == [said("a; b", "c")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [{"role": "asistant", "content": "a"}]},
            'message 1 has the role "asistant". Did you mean "assistant"',
        ),
        ({"messages": said("a", 5)}, "the content of message 2 must be text, and is 5"),
        ({"messages": ["a"]}, 'message 1 must have a "role"'),
        ({"messages": []}, "a conversation needs a message"),
        ({"messages": "a"}, '"messages" must be a list'),
        ({"text": "a"}, 'expected one of "messages", .* and found text'),
        ({"messages": said("a")}, "the assistant says nothing"),
        (
            {"instruction": "a", "output": "b", "history": ["c"]},
            '"history" must be a list of pairs',
        ),
    ],
)
def test_a_malformed_conversation_gives_its_file_and_line(record, message):
    write_records("chats.jsonl", [{"messages": said("a", "b")}, record])
    with pytest.raises(lmloom.LmloomError, match=f"chats.jsonl, line 2: {message}"):
        lmloom.check(
            tiny(
                data={"type": "chat", "train": "chats.jsonl", "validation": 0},
                model={"context": 64},
            )
        )


def test_small_passes_train_as_whole_batches_do():
    chat_model()
    write_records(
        "chats.jsonl", ({"messages": said("the " * i, "dog " * (9 - i))} for i in range(9))
    )
    spec, shapes = tuning(optimizer={"type": "sgd", "lr": 0.1}), []
    whole = train(spec, overrides={"train.pass_tokens": 10_000})
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, given: (
            shapes.append(given[0].ids.shape) if isinstance(module, lmloom.Model) else None
        )
    ):
        split = train(spec, overrides={"train.pass_tokens": 10})
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), atol=1e-5, rtol=0)
    assert {rows for rows, _ in shapes} == {1}
    assert len(set(shapes)) > 1


def test_check_marks_the_scored_tokens(cli):
    chat_model()
    Path("spec.toml").write_text(tomli_w.dumps(tuning(data={"train": sounds()})))
    assert "#   the dog?</s>\n#   <s>assistant\n#   ⟦barks</s>⟧\n" in cli("check", "spec.toml")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'input.txt' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 'a' * (messages | length + 1) * 2**31 }}", "more than 1,024 MB"),
        ("{{ 'a' * 2**22 }}", "it writes 4,194,304 characters"),
        ("{% if %}", "Expected an expression"),
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "more than 5 s",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_template_is_kept_within_bounds(template, message):
    with pytest.raises(lmloom.LmloomError, match=f"chat template fails: .*{message}"):
        render(template, {"messages": []})
    assert render("{{ word }}", {"word": "é\udc80"}) == "é\udc80"


def test_special_tokens_are_read_only_on_request(cli):
    tokenizer, text = chat_model().tokenizer, "<s>the dog</s>"
    for flag, wanted in (
        ([], tokenizer.encode(text)),
        (["--special-tokens"], [0, *tokenizer.encode("the dog"), 2]),
    ):
        (found,) = cli("score", "hf:hub", text, "--no-eos", "--per-token", "--json", *flag)
        assert [each["id"] for each in found["per_token"]] == wanted
        (written,) = cli(
            "generate", "hf:hub", f"--prompt={text}", "--seed=0", "--max-tokens=9", "--json", *flag
        )
        assert (
            written["text"]
            == lmloom.load("hf:hub").generate([wanted], seed=0, max_tokens=9)[0].text
        )
    own = scrambled(tiny())
    assert own.score("a<|endoftext|>b", special_tokens=True).ids == (97, 256, 98, 256)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model of our own, which has learned what each animal says."""
    folder = tmp_path_factory.mktemp("talker")
    data = {"type": "chat", "train": sounds(folder / "chats.jsonl"), "validation": 0}
    encoder = {
        "width": 32,
        "norm": "rms",
        "attention": {"qk_norm": False},
        "feed_forward": {"gated": True},
    }
    train(
        tiny(
            data=data, model={"context": 96, "bias": False}, encoder=encoder, train={"steps": 130}
        ),
        folder / "run",
    )
    return folder / "run"


def test_a_model_of_our_own_learns_to_answer_and_exports_its_template(talker):
    model = lmloom.load(talker)
    for animal, sound in SOUNDS.items():
        answer = model.chat(said(f"the {animal}?"), temperature=0)
        assert (answer.text, answer.finish) == (sound, "eos")
    assert oracle(export(model, "out"), TALK) == Jinja().transcript(model.tokenizer, TALK)[0]


def test_the_command_answers_a_text_and_each_line_or_record(cli, talker):
    assert cli("chat", talker, "the owl?", "--temperature=0") == "hoots\n"
    Path("lines.txt").write_text("the dog?\nthe cat?\n")
    wanted = [{"text": each, "finish": "eos"} for each in ("barks", "purrs")]
    for file in ("lines.txt", sounds(times=1)):
        assert cli("chat", talker, f"--input={file}", "--temperature=0", "--json")[:2] == wanted
    asking = (
        "chat",
        talker,
        "--input",
        write_records("a.jsonl", [{"prompt": "the owl?", "choices": [1]}]),
    )
    assert 'add "choices" to data.ignore' in cli(*asking, status=2)
    assert cli(*asking, "--set=data.ignore=choices", "--temperature=0").startswith("hoots")
    tooled = write_records("b.jsonl", [{"prompt": "a", "tools": [{"name": "x" * 99}]}])
    assert "context is 96" in cli("chat", talker, "--input", tooled, status=2)
    assert "top_p" in cli("chat", talker, "--top-p=7", status=2)


def test_a_conversation_equals_fresh_passes_and_outlives_the_context(
    cli, talker, monkeypatch, capsys
):
    model, lines = lmloom.load(talker), ["the dog?", "the owl?", "the cat?", "x" * 70, "the bee?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(lines)))
    found = [each["text"] for each in cli("chat", talker, "--seed=1", "--max-tokens=6", "--json")]
    asked = said(lines[0], found[0], lines[1])
    assert found[1] == model.chat(asked, seed=1, max_tokens=6).text
    assert found[4] == model.chat(said(lines[4]), seed=1, max_tokens=6).text


def test_a_question_that_the_model_cannot_see_whole_is_refused(cli, talker, monkeypatch):
    assert "220 tokens, and this model's context is 96" in cli(
        "chat", talker, "x" * 199 + "?", status=2
    )
    with pytest.raises(lmloom.LmloomError, match="this model's context is 96"):
        lmloom.load(talker).chat(said("x" * 200))
    typed = io.StringIO("x" * 200 + "\nthe owl?\n")
    monkeypatch.setattr(typed, "isatty", lambda: True)
    monkeypatch.setattr("sys.stdin", typed)
    assert [*terminal.converse(Assistant(lmloom.load(talker), {"max_tokens": 9}), [])] == [
        said("the owl?")
    ]


@attrs.frozen
class Interrupting(lmloom.Processor):
    def adjust_logits(self, logits, hypotheses):
        if hypotheses[0].length == 2:
            signal.raise_signal(signal.SIGINT)
        return logits


def test_control_c_ends_an_answer_and_the_next_turn_goes_on_from_it(talker):
    model, times = lmloom.load(talker), []
    assistant = Assistant(model, {"temperature": 0, "processors": [Interrupting()]})
    assert terminal.answer(assistant, said("the dog?"), str).text == "bar"
    model.encoder.register_forward_pre_hook(lambda _, given: times.append(given[0].shape[1]))
    found = terminal.answer(assistant, asked := said("the dog?", "bar", "the owl?"), str)
    assert times[0] == len("r_User:\nthe owl?\n\nAssistant:\n")
    assert found.text == model.chat(asked, temperature=0, max_tokens=3).text


@pytest.mark.slow
def test_smollm2_gets_the_ids_and_the_answer_of_transformers():
    model = public_model(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    for messages in (ROUNDS, ROUNDS[1:], said("  Hi 12345\n", "\nHello ")):
        assert Jinja().transcript(model.tokenizer, messages)[0] == oracle(name, messages)
    assert scored(model, said("Hi", "Hello", "And?", "Bye")) == ["Hello<|im_end|>", "Bye<|im_end|>"]
    answer = model.chat(said("What is the capital of France?"), temperature=0, max_tokens=12)
    assert answer.text.startswith("The capital of France is Paris.")
