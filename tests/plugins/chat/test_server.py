"""The server on loopback, through the real `openai` client. The oracle is the model in Python."""

import concurrent.futures
import contextlib
import http.client
import json
import re
import subprocess
import sys
import time

import openai
import pytest

from chats import said
from hub import edit_json, framed, load, save_random
from lmloom_chat.server.protocol import ChatCompletion, Completion, Refusal
from lmloom_chat.server.service import Batcher, Job, Service
from support import next_log_probs, scrambled, tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

KEY, GREEDY = "secret", {"model": "run", "temperature": 0}
ENDLESS = {"prompt": "a", "max_tokens": 4096, "logit_bias": {"256": -100}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = scrambled(tiny(model={"context": 64}))
    model.head.bias.data[128:] = -30  # It writes ASCII, and never ends.
    model.save(folder := tmp_path_factory.mktemp("served") / "run")
    command = [sys.executable, "-m", "lmloom", "serve", folder, "--port=0", f"--api-key={KEY}"]
    command.append("--special-tokens")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = re.search(r"http://127\.0\.0\.1:(\d+)/v1", line := server.stderr.readline())
            assert found, line + server.stderr.read()
            with openai.OpenAI(
                base_url=found[0],
                api_key=KEY,
                max_retries=0,
                timeout=60,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            ) as client:
                yield model, client, int(found[1])
        finally:
            server.terminate()
            log = server.communicate(timeout=30)[1]
    assert "Traceback" not in log, log


@contextlib.contextmanager
def posting(port, body, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    usual = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with contextlib.closing(connection):
        connection.request(
            "POST", path, body if isinstance(body, bytes) else json.dumps(body), usual | headers
        )
        yield connection


def posted(port, body, *arguments, **headers):
    with posting(port, body, *arguments, **headers) as connection:
        reply = connection.getresponse()
        return reply.status, json.load(reply)


def test_a_completion_is_what_generate_writes_whole_or_streamed(served):
    model, client, _ = served
    assert [each.id for each in client.models.list()] == ["run"]
    wanted = model.generate("the dog", max_tokens=20, seed=5, top_p=0.9)
    asked = {"model": "run", "prompt": "the dog", "max_tokens": 20, "seed": 5, "top_p": 0.9}
    whole = client.completions.create(**asked)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (wanted.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        7,
        20,
        27,
    )
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert ("".join(each.choices[0].text for each in chunks), last.usage) == (
        wanted.text,
        whole.usage,
    )
    stop = wanted.text[8:11]
    (cut,) = client.completions.create(**asked, stop=[stop]).choices
    assert (cut.text, cut.finish_reason) == (wanted.text.partition(stop)[0], "stop")


def test_chat_is_what_the_model_answers(served):
    model, client, _ = served
    messages = said("dog?", "yes", "so?", system="Hi")
    wanted = model.chat(messages, max_tokens=9, temperature=0)
    asked = GREEDY | {"messages": messages, "max_completion_tokens": 9}
    (choice,) = client.chat.completions.create(**asked, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
    assert [(*each.bytes,) for each in choice.logprobs.content] == [(i,) for i in wanted.ids]
    assert all(
        each.logprob == each.top_logprobs[0].logprob > each.top_logprobs[1].logprob
        for each in choice.logprobs.content
    )
    chunks = [each.choices[0] for each in client.chat.completions.create(**asked, stream=True)]
    assert "".join(each.delta.content for each in chunks) == wanted.text
    assert (chunks[0].delta.role, chunks[-1].finish_reason) == ("assistant", "length")


@pytest.mark.parametrize("prompt", ["the", [116, 104, 101]])
def test_echo_scores_the_prompt(served, prompt):
    model, client, _ = served
    (choice,) = client.completions.create(
        **GREEDY, prompt=prompt, max_tokens=1, echo=True, logprobs=1
    ).choices
    ids, found = [256] * (prompt == "the") + [*choice.text.encode()], choice.logprobs
    rows = [next_log_probs(model, ids[:end]) for end in range(len(ids) - 3, len(ids))]
    assert (found.tokens[:3], found.text_offset) == (["t", "h", "e"], [0, 1, 2, 3])
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[1:] == pytest.approx(
        [row[i].item() for row, i in zip(rows, ids[-3:], strict=True)], abs=1e-4
    )
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
        [row.max().item() for row in rows], abs=1e-4
    )
    (alone,) = client.completions.create(
        **GREEDY, prompt=prompt, max_tokens=0, echo=True, logprobs=0
    ).choices
    assert (alone.text, alone.logprobs.token_logprobs) == ("the", found.token_logprobs[:3])


def test_the_harness_gets_the_figures_that_it_gets_from_the_model(served):
    api = pytest.importorskip("lm_eval.models.openai_completions").LocalCompletionsAPI
    model, _, port = served
    ids = [256, *b"the dog barks"]
    asked = {
        "prompt": [ids],
        "temperature": 0,
        "max_tokens": 1,
        "logprobs": 1,
        "seed": 1,
        "echo": True,
    }
    ((log_prob, is_greedy),) = api.parse_logprobs(posted(port, asked)[1], [ids], [8])
    assert (log_prob, is_greedy) == (
        pytest.approx(model.score(" barks", given="the dog", eos=False).log_prob, abs=1e-4),
        False,
    )


def test_penalties_and_biases_change_the_logits(served):
    _, client, _ = served
    asked = GREEDY | {"prompt": "a", "max_tokens": 6, "logit_bias": {"120": 100, "121": 100}}
    assert set(client.completions.create(**asked).choices[0].text) <= {"x", "y"}
    plain, penalised = (
        client.completions.create(**GREEDY, prompt="a", max_tokens=50, frequency_penalty=p)
        .choices[0]
        .text
        for p in (0, 2)
    )
    assert len(set(penalised)) > len(set(plain))


def test_clients_at_once_get_what_each_would_alone_whatever_the_others_send(served):
    model, client, port = served

    def ask(number):
        if number % 3 == 2:
            return posted(port, {"prompt": [999]})[0]
        choices = client.completions.create(
            model="run", prompt="x" * number, max_tokens=30, seed=number, n=2
        ).choices
        return [each.text for each in choices]

    with concurrent.futures.ThreadPoolExecutor(9) as pool:
        for number, found in enumerate(pool.map(ask, range(9))):
            wanted = [
                model.generate("x" * number, max_tokens=30, seed=number + i).text for i in (0, 1)
            ]
            assert found == (400 if number % 3 == 2 else wanted)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_disconnect(served, stream):
    port = served[2]

    def eventually(status):
        for _ in range(200):
            with (
                posting(port, {"max_tokens": 0, "n": 100}) as probe,
                contextlib.suppress(TimeoutError),
            ):
                probe.sock.settimeout(0.3)
                if probe.getresponse().status == status:
                    return
            time.sleep(0.02)
        pytest.fail(f"it never answered {status}")

    body = ENDLESS | {"n": 100, "stream": stream}
    with posting(port, body), posting(port, body):
        time.sleep(0.3)
        eventually(429)
    eventually(200)


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        ({}, {"Authorization": "Bearer wrong"}, 401, "API key"),
        ({}, {"Host": "example.com"}, 403, "only to localhost"),
        ({}, {"Host": "localhost.example.com:80"}, 403, "only to localhost"),
        ({}, {"Content-Type": "text/plain"}, 415, "send JSON"),
        (b"{", {}, 400, "the body: Invalid JSON"),
        (b"[" * 5000, {}, 400, "the body: Invalid JSON"),
        (b'{"temperature": NaN}', {}, 400, "temperature"),
        (b'{"prompt": "\\ud800"}', {}, 400, "the body"),
        pytest.param(b" " * (2**22 + 1), {}, 413, "at most 4,194,304 bytes", id="large"),
        ({"prompt": "a" * 64}, {}, 400, "65 tokens, and this model's context is 64"),
        ({"prompt": "a" * 5000}, {}, 400, "5,000 characters"),
        ({"messages": said("a" * 5000)}, {}, 400, "5,000 characters"),
        ({"messages": said(*"a" * 99)}, {}, 400, "99 messages"),
        ({"logit_bias": dict.fromkeys(range(2000), "a")}, {}, 400, "at most 1,024 ids"),
        ({"tool_choice": "required"}, {}, 400, "tool_choice: this server does not"),
        ({"modalities": ["audio"]}, {}, 400, "modalities: this server does not"),
        ({"messages": said([{"type": "image_url"}])}, {}, 400, 'a part of type "image_url"'),
        (
            {"messages": [*said("a"), {"role": "assistant", "tool_calls": [{"name": "add"}]}]},
            {},
            400,
            "the last message calls a tool",
        ),
        ({"prompt": [1, -1]}, {}, 400, "ids go from 0 to 256"),
        ({"prompt": ["a"] * 65, "n": 2}, {}, 400, "at most 128 texts"),
        ({"prompt": [[None]] * 999}, {}, 400, "at most 128 texts"),
        ({"max_tokens": 4097}, {}, 400, "at most 4,096"),
        ({"stop": ""}, {}, 400, "stop"),
        ({"suffix": "b"}, {}, 400, "suffix: this server does not support it"),
        ({"messages": [{"role": "boss", "content": "a"}]}, {}, 400, 'the role "boss"'),
        (
            {"messages": said("a"), "tools": [{"type": "function"}]},
            {},
            400,
            "tools.0.function: Field required",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_in_openais_format(served, body, headers, status, message):
    path = (
        "/v1/chat/completions"
        if isinstance(body, dict) and "messages" in body
        else "/v1/completions"
    )
    found, reply = posted(served[2], body, path, **headers)
    assert (found, {*reply["error"]}) == (status, {"message", "type", "param", "code"})
    assert message in reply["error"]["message"]


def test_an_unknown_path_and_neutral_options(served):
    assert posted(served[2], {}, "/v1/embeddings")[0] == 404
    assert (
        posted(served[2], {"suffix": None, "best_of": 1, "user": "a"}, Host="localhost:1")[0] == 200
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
        {"tool_choice": "none", "modalities": ["text"]},
        {"prompt_cache_key": "a", "safety_identifier": "b"},
        {"top_k": 0},
        {"top_k": -1},
        {"temperature": 1, "top_p": 0},
        {"max_tokens": 2, "max_completion_tokens": 9},
        {"max_completion_tokens": None},
        {"repetition_penalty": 1},
    ],
    ids=str,
)
def test_what_ordinary_clients_send_changes_no_answer(served, keys):
    model, _, port = served
    asked = GREEDY | {"messages": said("dog?"), "max_tokens": 9} | keys
    (choice,) = posted(port, asked, "/v1/chat/completions")[1]["choices"]
    assert (
        choice["message"]["content"] == model.chat(said("dog?"), max_tokens=9, temperature=0).text
    )


def test_the_repetition_penalty_is_that_of_generate(served):
    model, _, port = served
    options = {"max_tokens": 20, "temperature": 0}
    plain, wanted = (model.generate("a", repetition_penalty=p, **options).text for p in (1, 3))
    (choice,) = posted(port, {"prompt": "a", "repetition_penalty": 3} | options)[1]["choices"]
    assert choice["text"] == wanted != plain


@pytest.mark.parametrize("given", [{}, {"repetition_penalty": 1}, {"repetition_penalty": 1.2}])
def test_a_hub_models_own_penalty_applies_once_unless_another_is_given(given):
    save_random("llama")
    edit_json("hub/generation_config.json", repetition_penalty=1.5)
    model, updates = load(), []
    prompt, batcher = framed(model, "the dog"), Batcher(model)
    asked = Completion(prompt="the dog", temperature=0, **given)

    def report(update):
        updates.append(update.piece.content)
        if update.finish or update.refusal:
            batcher.stop()

    batcher.submit(Job(asked, prompt, 0, {"max_tokens": 30}, report))
    batcher.run()
    assert "".join(updates) == model.generate("the dog", max_tokens=30, temperature=0, **given).text


def test_a_draft_changes_no_text_and_no_log_probability():
    def replies(draft):
        batcher, found = Batcher(model, draft=draft), []
        asked = Completion(prompt="", temperature=0, logprobs=1, frequency_penalty=0.01)

        def report(update):
            found.append(update)
            if update.finish or update.refusal:
                batcher.stop()

        batcher.submit(Job(asked, [256, *b"ab ab"], 0, {"max_tokens": 50}, report))
        batcher.run()
        return len(found), [token for update in found for token in update.tokens]

    model = scrambled(tiny(model={"context": 64}))
    model.head.bias.data[97] = 9
    (steps, plain), (fewer, drafted) = replies(None), replies("lookup")
    assert fewer < steps / 2
    assert [token.symbol for token in drafted] == [token.symbol for token in plain]
    wanted = pytest.approx([token.log_prob for token in plain], abs=1e-4)
    assert [token.log_prob for token in drafted] == wanted


def test_a_setting_that_the_server_cannot_heed_stops_it_at_once(cli):
    save_random("llama")
    edit_json("hub/generation_config.json", suppress_tokens=[5])
    assert "--set model_defaults=false" in cli("serve", "hf:hub", "--port=0", status=2)
    Batcher(load(), model_defaults=False)


def test_health_needs_no_key(served):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served[2])) as connection:
        connection.request("GET", "/health")
        assert json.load(connection.getresponse()) == {"status": "ok"}


def test_a_prompt_spells_special_tokens_only_on_request(served):
    model, client, _ = served
    text = "<|endoftext|>a<|endoftext|>b"
    (choice,) = client.completions.create(**GREEDY, prompt=text, max_tokens=9).choices
    assert choice.text == model.generate([[97, 256, 98]], max_tokens=9, temperature=0)[0].text
    (plain,) = Service(Batcher(model), "run", special_tokens=False).prompts(Completion(prompt=text))
    assert plain.ids == [256, *text.encode()]


@pytest.mark.parametrize("key", ["prompt", "stop", "messages"])
@pytest.mark.parametrize("item", [None, [None]], ids=str)
def test_a_list_of_bad_items_costs_no_error_for_each(key, item):
    kind = ChatCompletion if key == "messages" else Completion
    with pytest.raises(Refusal) as caught:
        kind.parse(json.dumps({key: [item] * 100}).encode())
    assert caught.value.body["error"]["param"] == key
    assert caught.value.__context__.error_count() < 5


def test_another_address_needs_a_key_and_a_taken_port_is_named(cli, served):
    assert "needs --api-key" in cli("serve", "any", "--host=0.0.0.0", status=2)
    assert "cannot listen on 127.0.0.1" in cli("serve", "any", f"--port={served[2]}", status=2)
