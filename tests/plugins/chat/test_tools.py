"""Tools go through a template as in transformers, and what a model writes is read back."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lmloom
from chats import CHATML, said
from hub import as_transformers_reads_it_today
from lmloom import Conversation, LmloomError
from lmloom_chat.template import PLAIN, Jinja
from support import scrambled, tiny, write_records
from templates import (
    ADD,
    BARE,
    DEEPSEEK,
    ENDS,
    FENCED,
    NUMBERED,
    PYTHONIC,
    TAGGED,
    TODAY,
    TOOLS,
    XML,
    Chat,
    real,
)


def calling(*arguments, content=None, **others):
    calls = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": "add", "arguments": own}}
        for i, own in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **others}


def loop(arguments, **others):
    result = {"role": "tool", "content": 'a "9"', "tool_call_id": "abcdefgh0"}
    return [*said("sum?"), calling(arguments, **others), result, *said("", "nine")[1:]]


CALL = '{"name": "add", "arguments": {"x": 7}}'
OURS = {
    "bare": (BARE, '{"name": "add", "parameters": {"x": 7}}<|end|>', "nine<|end|>"),
    "tagged": (TAGGED, f"<|call|>{CALL}<|/call|><|end|>", "nine<|end|>"),
    "numbered": (NUMBERED, f'[CALLS] [{CALL[:-1]}, "id": "abcdefgh0"}}]<|end|>', "nine<|end|>"),
    "fenced": (FENCED, '<|call|>function=add```{"x": 7}```<|end|>', "nine<|end|>"),
    "xml": (XML, "</think><f=add><p=x>\n7\n</p></f><|end|>", "</think>nine<|end|>"),
    "plain": (PLAIN, f"<tool_call>\n{CALL}\n</tool_call><|endoftext|>", "nine<|endoftext|>"),
}


@pytest.mark.parametrize("end", ["<|end|>", "<|endoftext|>"])
@pytest.mark.parametrize("name", OURS)
def test_a_call_is_scored_and_its_result_is_not(name, end):
    source, *wanted = OURS[name]
    chat = Chat(source, "<|endoftext|>" if name == "plain" else end)
    theirs = loop('{"x": 7}' if name == "fenced" else {"x": 7})
    for messages in (loop({"x": 7}), loop('{"x": 7}')):
        assert chat.ours("transcript", messages, tools=TOOLS)[0] == chat.oracle(theirs, tools=TOOLS)
        assert chat.scored(messages, tools=TOOLS) == wanted
        asked = chat.oracle(theirs[:3], tools=TOOLS, add_generation_prompt=True)
        assert chat.ours("prompt", messages[:3], tools=TOOLS) == asked


@as_transformers_reads_it_today
def test_a_template_that_takes_either_form_gets_the_one_that_was_given():
    chat = Chat(PLAIN.replace("message.content or ''", "message.content | default('-')"))
    for messages in (loop('{"x":7}'), loop({"x": 7}, content="")):
        assert chat.ours("transcript", messages)[0] == chat.oracle(messages)


def test_reasoning_and_content_are_scored_with_several_calls():
    messages = [*said("sum?"), calling({"x": 7}, {"x": 7}, content="So", reasoning="hm")]
    one = f" <|call|>{CALL}<|/call|>"
    assert Chat(TAGGED).scored(messages) == [f"<think>hm</think>So{one}{one}<|end|>"]


def test_ids_are_made_up_for_a_template_that_needs_them():
    bare = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"x": 7}}] * 2}
    results = [{"role": "tool", "content": text} for text in "ab"]
    chat, messages = Chat(NUMBERED), [*said("sum?"), bare, *results, bare, *results, bare]
    text = chat.theirs.decode(chat.ours("transcript", messages)[0])
    assert re.findall(r"(.)#call0000(\d)", text) == [*zip("abab", "1234", strict=True)]
    assert [own[:7] for own in chat.scored(messages)] == ["[CALLS]"] * 3


@pytest.mark.parametrize(
    ("source", "messages", "lost"),
    [
        (CHATML, said("a", "b"), 'the "tools". Name one that has them as chat_template.file'),
        (BARE, loop({"x": 7}, content="Well"), "the text of message 2"),
        (BARE, [*said("a"), calling({"x": 7}, {"x": 81})], 'the "tool_calls" of message 2'),
        (TAGGED.replace("in messages", "in messages[:2]"), loop({}), "the text of message 3"),
    ],
    ids=["tools", "content", "second-call", "result"],
)
def test_what_a_template_would_lose_is_refused(source, messages, lost):
    with pytest.raises(LmloomError, match=f"leaves out {lost}"):
        Chat(source).ours("transcript", messages, tools=TOOLS)


def test_a_tool_or_a_result_that_spells_a_special_token_stays_text():
    chat, messages = Chat(TAGGED, "<|end|>"), loop({"s": "<|end|>"})
    messages[2]["content"] = "<|end|>"
    ids, _ = chat.ours("transcript", messages, tools=[ADD | {"description": "<|end|>"}])
    assert ids.count(chat.tokenizer.eos) == len(messages)


def test_a_last_message_of_the_assistant_is_continued():
    chat = Chat(TAGGED)
    for text in ("It is", "It is ", "a\n"):
        messages = [*loop({"x": 7})[:3], *said("", text)[1:]]
        wanted = chat.oracle(messages, tools=TOOLS, continue_final_message=True)
        assert chat.ours("prompt", messages, tools=TOOLS) == wanted
    with pytest.raises(LmloomError, match="the last message calls a tool"):
        chat.ours("prompt", loop({})[:2])
    model, options = scrambled(tiny(model={"context": 96})), {"temperature": 0, "max_tokens": 5}
    wanted = model.generate("User:\na\n\nAssistant:\nIt is", **options)
    assert model.chat(said("a", "It is"), **options).text == wanted.text


# Records


def read(name):
    return [*lmloom.get("data", "chat")(train=name).examples([lmloom.Source(name)])]


FORMS = {
    "openai": {"messages": loop('{"x": 7}'), "tools": TOOLS},
    "text": {"messages": json.dumps(loop({"x": 7})), "tools": json.dumps(TOOLS)},
    "functions": {
        "functions": [ADD],
        "messages": [
            *said("sum?"),
            {"role": "assistant", "function_call": {"name": "add", "arguments": '{"x": 7}'}},
            {"role": "function", "name": "add", "content": 'a "9"'},
            *said("", "nine")[1:],
        ],
    },
    "sharegpt": {
        "tools": json.dumps([ADD]),
        "conversations": [
            {"from": "human", "value": "sum?"},
            {"from": "function_call", "value": CALL},
            {"from": "observation", "value": 'a "9"'},
            {"from": "gpt", "value": "nine"},
        ],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_record_is_trained_on_alike(form):
    chat = Chat(TAGGED)
    framing = lmloom.Framing(tokenizer=chat.tokenizer, context=999, template=chat.template)
    (row,) = framing.transcribe(*read(write_records("a.jsonl", [FORMS[form]])))
    assert [*row.ids, row.targets[-1]] == chat.oracle(loop({"x": 7}), tools=TOOLS)
    assert chat.theirs.decode(row.targets) == "".join(OURS["tagged"][1:])


def test_parquet_does_not_give_a_call_the_keys_of_others():
    records = [{"messages": loop(arguments)} for arguments in ({"x": 7}, {"s": "a"})]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    calls = [talk.messages[1]["tool_calls"] for talk in read("a.parquet")]
    assert calls == [record["messages"][1]["tool_calls"] for record in records]


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_arguments_are_read_under_their_other_names(key):
    function = {"name": "add", key: {"x": 7}}
    for call in (function, {"function": function}):
        talk = Conversation.of([*said("sum?"), {"role": "assistant", "tool_calls": [call]}])
        assert Chat(TAGGED).scored(talk.messages) == [OURS["tagged"][1]]


def test_results_are_put_in_the_order_of_their_calls():
    results = [{"role": "tool", "content": n, "tool_call_id": f"abcdefgh{n}"} for n in "201"]
    talk = Conversation.of([*said("sum?"), calling({}, {}, {}), *results])
    assert [message["content"] for message in talk.messages[2:]] == [*"012"]


def test_a_result_that_is_no_text_becomes_json():
    talk = Conversation.of([{"role": "tool", "content": c} for c in (9, {"é": [1]}, [{"a": 1}])])
    assert [m["content"] for m in talk.messages] == ["9", '{"é": [1]}', '[{"a": 1}]']


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"tools": "[{"}, '"tools" is not valid JSON'),
        ({"tools": [{"type": "function"}]}, '"tools" must be a list of tools, each with a "name"'),
        ({"tools": [{"name": "\ud83d"}]}, "a tool or a variable has half of a surrogate pair"),
        ({"chat_template_kwargs": [1]}, "a template's variables must be a table"),
        ({"messages": [{"from": "function_call", "value": "add(7)"}]}, "a function_call is not"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            'the "tool_calls" of message 1',
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "add", "x": 7}]}]},
            r'a call of message 1 has \["x"\] in place of "arguments"',
        ),
        ({"messages": [calling({}) | {"role": "user"}]}, "message 1 .* only the assistant can"),
    ],
)
def test_a_malformed_tool_or_call_gives_its_line(changes, problem):
    with pytest.raises(LmloomError, match=f"a.jsonl, line 1: {problem}"):
        read(write_records("a.jsonl", [FORMS["openai"] | changes]))


def test_a_preset_makes_room_for_tools_and_their_characters():
    data = {"type": "chat", "train": write_records("a.jsonl", [FORMS["openai"]]), "validation": 0}
    model = lmloom.build({"data": data, "tokenizer": "char"})
    ids = model.batch(read("a.jsonl")).ids[0].tolist()
    assert json.dumps(TOOLS[0]) in model.tokenizer.decode(ids)
    assert model.tokenizer.unknown not in ids


def test_a_template_that_knows_no_tools_says_so():
    class Older(Jinja):
        def prompt(self, tokenizer, messages):
            return super().prompt(tokenizer, messages)

    assert Conversation.of(said("a")).keywords_for(Older()) == {}
    with pytest.raises(LmloomError, match="the chat template Older takes no tools"):
        Conversation.of(said("a"), tools=TOOLS).keywords_for(Older())


# From text back to a message

WORDS = st.lists(st.sampled_from(["a", " b", "é🙂", "<", "{", '"', "\\", "\nc", "7"]), max_size=4)
WORDS = WORDS.map(lambda words: "".join(words).strip())
ARGUMENTS = st.fixed_dictionaries({}, optional={"s": WORDS, "x": st.integers() | st.booleans()})


@pytest.mark.parametrize("name", OURS)
def test_whatever_transformers_writes_is_read_back_in_any_pieces(name):
    chat = Chat(OURS[name][0], "<|endoftext|>" if name == "plain" else "<|end|>")
    asked = chat.oracle(said("sum?"), tools=TOOLS, add_generation_prompt=True, tokenize=False)
    has_all, most = name in ("tagged", "xml", "plain"), 1 if name == "bare" else 3

    @settings(max_examples=15, suppress_health_check=[HealthCheck.nested_given])
    @given(WORDS, WORDS, st.lists(ARGUMENTS, max_size=most), st.integers(1, 9))
    def check(reasoning, content, calls, step):
        reasoning, content = reasoning * has_all, content * (has_all or not calls)
        answer = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        if calls:
            spelled = map(json.dumps, calls) if name == "fenced" else calls
            answer |= calling(*spelled, content=content or None)
        text = chat.oracle([*said("sum?"), answer], tools=TOOLS, tokenize=False)
        wanted = [{"name": "add", "arguments": own} for own in calls]
        assert chat.read(text.removeprefix(asked), step=step) == (reasoning, content, wanted)

    check()


def test_text_comes_out_as_soon_as_it_cannot_be_a_marker():
    parser = Chat(PLAIN).ours("parser", said("a"), tools=TOOLS)
    pieces = [
        "<thi",
        "nk>\nhm",
        "\n</th",
        "ink>\nIt <",
        "is",
        " <tool_",
        f"call>{CALL}</tool_call>",
    ]
    found = [parser.feed(piece)[:2] for piece in pieces]
    assert found == [("", ""), ("hm", ""), ("", ""), ("", "It"), ("", " <is"), ("", ""), ("", "")]
    assert parser.finish() == ("", "", (json.loads(CALL),))


@pytest.mark.parametrize(
    "text",
    [
        f"So <tool_call>\n{CALL[:-5]}",
        '<tool_call>{"name": "add", "arguments": 7}</tool_call> and more ',
        '<tool_call>{"name": "add", "arguments": ' + "[" * 9999,
        " It is <tool",
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
    ],
    ids=["cut", "no-object", "deep", "begun", "not-offered"],
)
def test_what_only_looks_like_a_call_is_content(text):
    assert Chat(PLAIN).read(text, step=50) == ("", text, [])


def test_a_whole_call_counts_although_the_next_is_cut_off():
    cut = f"<tool_call>\n{CALL[:-5]}"
    found = Chat(PLAIN).read(f"<tool_call>\n{CALL}\n</tool_call>\n{cut}")
    assert found == ("", cut, [json.loads(CALL)])


@pytest.mark.parametrize("step", [1, 50])
def test_an_answer_keeps_its_indent_after_reasoning(step):
    assert Chat(PLAIN).read("<think>\nhm\n</think>\n  x\n  y", step=step) == ("hm", "  x\n  y", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["7", "8"]}, "7", "7"),
        ({"enum": [7, "many"]}, "7", 7),
        ({"$ref": "#/$defs/Text"}, "true", "true"),
        ({"$ref": "#/properties/x"}, "7", 7),
    ],
)
def test_the_schema_says_whether_a_value_in_tags_is_text(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Text": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    *_, calls = Chat(XML).read(f"</think><f=add><p=x>\n{written}\n</p></f>", tools=tools)
    assert calls == [{"name": "add", "arguments": {"x": value}}]


def test_calls_are_looked_for_only_if_there_are_tools():
    text = OURS["bare"][1].removesuffix("<|end|>")
    assert Chat(BARE).read(text, tools=None) == ("", text, [])
    assert Chat(PYTHONIC).read("a", tools=None) == ("", "a", [])
    with pytest.raises(LmloomError, match=r"call as '\[add\(x=1,\)\]', which cannot be read back"):
        Chat(PYTHONIC).read("a")


@pytest.mark.parametrize("tool", [None, "add"])
@pytest.mark.parametrize("name", OURS)
def test_a_forced_call_starts_as_in_training(name, tool):
    chat, asked = Chat(OURS[name][0], "<|endoftext|>"), said("sum?")
    parser = chat.ours("parser", asked, tools=TOOLS)
    start = chat.ours("prompt", asked, tools=TOOLS, start=parser.force_call(tool))
    whole, _ = chat.ours("transcript", loop({"x": 7})[:2], tools=TOOLS)
    assert whole[: len(start)] == start
    rest = chat.theirs.decode(whole[len(start) :])
    assert ("add" in rest) == (tool is None)
    assert (parser.feed(rest.removesuffix("<|endoftext|>")), parser.finish().tool_calls) == (
        ("", "", ()),
        (json.loads(CALL),),
    )
    with pytest.raises(LmloomError, match='there is no tool "sub"'):
        parser.force_call("sub")


# The real templates


@pytest.mark.parametrize("name", ENDS)
def test_a_real_template_gives_the_ids_of_transformers(name):
    chat, messages = real(name), said("one", "1", "two", "It is ")
    for variables in (TODAY, TODAY | {"enable_thinking": False}):
        ids, _ = chat.ours("transcript", messages, variables=variables)
        assert ids == chat.oracle(messages, **variables)
        for count, how in ((3, "add_generation_prompt"), (4, "continue_final_message")):
            wanted = chat.oracle(messages[:count], **{how: True}, **variables)
            assert chat.ours("prompt", messages[:count], variables=variables) == wanted
    assert chat.scored(messages)[0].strip() == f"1{ENDS[name]}"


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3", f"<tool_call>\n{CALL}\n</tool_call>"),
        ("llama3_2", CALL.replace("arguments", "parameters")),
        ("mistral_7b_v0_3", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefgh0"}}]'),
    ],
)
def test_a_real_template_scores_a_call_and_reads_it_back(name, call):
    chat, messages, given = real(name), loop({"x": 7}), {"tools": TOOLS, "variables": TODAY}
    ids, _ = chat.ours("transcript", loop('{"x": 7}'), **given)
    assert ids == chat.oracle(messages, tools=TOOLS, **TODAY)
    first, last = chat.scored(messages, **given)
    assert first == call + ENDS[name]
    assert chat.read(first) == ("", "", [json.loads(CALL)])
    assert chat.read(last, messages[:3]) == ("", "nine", [])
    ruled = [*said(system="Rules"), *messages]
    assert chat.scored(ruled, **given) == [first, last]
    assert "Rules" in chat.theirs.decode(chat.ours("prompt", ruled[:4], **given))


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v5"])
def test_deepseek_scores_calls_and_has_no_place_for_tools(name):
    chat = real(name)
    assert chat.ours("transcript", loop({"x": 7}))[0] == chat.oracle(loop('{"x": 7}', content=""))
    first, last = chat.scored(loop({"x": 7}))
    assert re.fullmatch(f'(?s)<｜tool▁calls▁begin｜>.*add.*{{"x": 7}}.*end｜>{DEEPSEEK}', first)
    assert last == f"nine{DEEPSEEK}"
    for lacking in (chat, real("gemma3")):
        with pytest.raises(LmloomError, match='leaves out the "tools"'):
            lacking.ours("prompt", said("a"), tools=TOOLS)


def test_real_reasoning_is_told_from_the_answer():
    wanted = ("hm", "nine", [])
    assert real("qwen3").read("<think>\nhm\n</think>\n\nnine") == wanted
    assert real("qwen3").read("nine", variables={"enable_thinking": False}) == ("", "nine", [])
    assert real("deepseekv3").read("hm\n</think>\n\nnine", tools=None) == wanted
