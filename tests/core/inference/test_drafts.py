"""Speculative decoding, and decoders with a loop of their own. The oracle is the plain engine."""

import itertools
import math
import random

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lmloom
from lmloom._inference.drafts import Guesser
from lmloom._inference.kv_cache import KVCache
from lmloom_decoding.decoders import Greedy, Sampling
from lmloom_decoding.drafters import Lookup
from support import (
    ENCODERS,
    LETTERS,
    MASKED,
    OPEN_TRANSFORMERS,
    counted_passes,
    next_log_probs,
    scrambled,
    tiny,
)


class Summing(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.linear, self.options = nn.Linear(16, 16), options

    def forward(self, x, layout, state):
        is_wrong = self.options.forgets and state is not None and x.shape[1] > 3
        sums = x.cumsum(1) + (0 if state is None or is_wrong else state)
        return self.linear(x + sums.sin()), sums[:, -1:]


@attrs.frozen
class Stranger(lmloom.Encoder):
    """It honours nothing. One that `forgets` loses its state in a pass of over three tokens."""

    width: int = 16
    recurrent: bool = True
    forgets: bool = False

    def build(self, blueprint):
        return Summing(self)


COPYING = {"type": "n-gram", "rows": 64, "reach": 200}
MODELS = {
    **{name: {"encoder": ENCODERS[name]} for name in ("transformer", "learned", "lstm")},
    **{name: {"encoder": OPEN_TRANSFORMERS[name]} for name in ("windows", "latent", "hybrid")},
    "prefix": {"encoder": {"direction": "prefix"}},
    "experts": {"encoder": {"feed_forward": {"type": "moe", "experts": 4}}},
    "copying": {"model": {"context": 48, "embedding": COPYING}},
    "stranger": {"encoder": {"type": Stranger}},
    "bounded stranger": {"encoder": {"type": Stranger, "recurrent": False}},
}
PROMPTS = ["the dog", "a", "the owl hoots and the cat", "", "the dog"]


@attrs.frozen
class Endless(lmloom.Processor):
    def adjust_logits(self, logits, hypotheses):
        return logits.index_fill(1, torch.tensor([256]), -math.inf)


@attrs.frozen
class Knowing(lmloom.Drafter):
    """It knows the `texts`, and gets a share of their tokens wrong."""

    texts: tuple
    wrong: float = 0.0
    cost = 0.0

    def draft(self, model, ids, hidden, count):
        text = next((text for text in self.texts if text[: len(ids)] == ids), ())
        places = enumerate(text[len(ids) :][:count], len(ids))
        return [s ^ (random.Random(n + len(text)).random() < self.wrong) for n, s in places]


def model_of(name):
    return scrambled(tiny(**{"model": {"context": 48}} | MODELS[name]))


def knowing(model, prompts, written, wrong=0.0):
    starts = ((model.tokenizer.bos, *model.tokenizer.encode(prompt)) for prompt in prompts)
    return Knowing(tuple(a + b.ids for a, b in zip(starts, written, strict=True)), wrong)


def served(model, prompts, draft, **options):
    """A request joins at every third step."""
    engine, waiting, requests = lmloom.Engine(model, draft=draft), [*prompts], []
    for step in itertools.count():
        if waiting and step % 3 == 0:
            requests.append(engine.submit(waiting.pop(0), **options))
        if not (engine.step() or waiting):
            break
    return requests


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("wrong", [0.0, 0.07])
def test_the_text_is_the_same_alone_in_a_batch_and_in_an_engine(name, wrong):
    model, options = model_of(name), {"max_tokens": 70, "seed": 3, "processors": [Endless()]}
    plain = model.generate(PROMPTS, **options)
    draft = knowing(model, PROMPTS, plain, wrong)
    assert model.generate(PROMPTS, draft=draft, **options) == plain
    (alone,) = served(model, PROMPTS[:1], draft, **options)
    assert alone.result() == plain[0]
    assert alone.drafted_tokens > (20 if wrong else 45)
    together = served(model, PROMPTS[:4], draft, **options)
    assert [request.result() for request in together] == plain[:4]
    if not (wrong or "stranger" in name):
        assert all(request.drafted_tokens > 20 for request in together)


def test_rows_of_one_batch_each_follow_their_own_drafts(monkeypatch):
    model, options = model_of("transformer"), {"max_tokens": 40, "seed": 1}
    plain = model.generate(PROMPTS[:2], **options)
    draft = knowing(model, PROMPTS[:2], plain, 0.1)
    model.generate(PROMPTS[:2], draft=draft, **options)
    reads, read = [], KVCache.read
    monkeypatch.setattr(KVCache, "read", lambda *given: reads.append(1) or read(*given))
    assert model.generate(PROMPTS[:2], draft=draft, **options) == plain
    assert len(reads) < 0.6 * 40


@pytest.mark.parametrize(("right", "is_checked"), [(7, False), (16, True)])
def test_a_short_streak_of_luck_is_not_worth_a_check(right, is_checked):
    model, options = model_of("transformer"), {"seed": 1, "processors": [Endless()]}
    answer = model.generate("the", max_tokens=right, **options)
    text = [model.tokenizer.bos, *model.tokenizer.encode("the"), *answer.ids]

    class Lucky(lmloom.Drafter):
        def draft(self, model, ids, hidden, count):
            return text[len(ids) :][:count]

    (request,) = served(model, ["the"], Lucky(), max_tokens=30, **options)
    assert (request.drafted_tokens > 0) == is_checked


def test_a_model_that_cannot_check_a_draft_still_gives_the_right_text():
    model = scrambled(tiny(encoder={"type": Stranger, "forgets": True}))
    plain = model.generate("the", max_tokens=30, seed=1)
    (request,) = served(model, ["the"], knowing(model, ["the"], [plain]), max_tokens=30, seed=1)
    assert (request.result(), request.drafted_tokens) == (plain, 0)


@pytest.mark.parametrize("name", ["transformer", "hybrid"])
@pytest.mark.parametrize("length", range(9, 14))
def test_a_later_prompt_goes_on_from_a_text_that_ended_inside_a_draft(name, length):
    model, options = model_of(name), {"temperature": 0, "processors": [Endless()]}
    whole = model.generate("the", max_tokens=30, **options)
    engine = lmloom.Engine(model, draft=knowing(model, ["the"], [whole]))
    first = engine.submit("the", max_tokens=length, **options)
    while engine.step():
        pass
    prompt = [*b"the", *first.result().ids, *b"owl"]
    second = engine.submit(prompt, max_tokens=9, **options)
    while engine.step():
        pass
    assert second.cached_tokens > 4
    assert second.result() == model.generate([prompt], max_tokens=9, **options)[0]


def test_a_poor_drafter_is_soon_left_unchecked_and_a_costly_one_seldom_asked(monkeypatch):
    asked = []

    class Poor(lmloom.Drafter):
        cost = 0.1

        def draft(self, model, ids, hidden, count):
            asked.append(count)
            return [0] * count

    options = {"max_tokens": 200, "seed": 0, "processors": [Endless()]}
    model = scrambled(tiny(model={"context": 256}))
    model.generate("the", draft=Poor(), **options)
    asked.clear()
    passes = counted_passes(monkeypatch)
    model.generate("the", draft=Poor(), **options)
    assert 0 < sum(time > 1 for _, time in passes[1:]) <= 2
    assert 10 < sum(asked) < 30


# The distribution, exactly


@attrs.frozen
class Scripted(Sampling):
    """Takes the tokens of a script, and notes the probability with which sampling would have."""

    script: tuple = ()
    chances: list = attrs.Factory(list)

    def choose(self, log_probs, generator):
        symbol = self.script[len(self.chances)]
        self.chances.append(float(self.distribution(log_probs)[0, symbol]))
        return torch.tensor([symbol])


class Repeating(lmloom.Drafter):
    cost = 0.0

    def draft(self, model, ids, hidden, count):
        return [ids[-1]] * count


def chances_of(model, draft, **options):
    """The probability of every text of up to six tokens, and the tokens that were drafted."""
    found, drafted, open_ = {}, 0, [()]
    while open_:
        start = open_.pop()
        for symbol in range(model.tokenizer.size):
            decoder = Scripted(top_p=0.9, temperature=1.5, script=(*start, symbol))
            size = len(decoder.script)
            engine = lmloom.Engine(model, draft=draft)
            request = engine.submit("", decoder=Noting(decoder), max_tokens=6, **options)
            while not request.done and len(decoder.chances) < size:
                engine.step()
            drafted += request.drafted_tokens
            if not (chance := math.prod(decoder.chances[:size])):
                continue
            if size == 6 or symbol == model.tokenizer.eos:
                found[decoder.script] = chance
            else:
                open_.append(decoder.script)
    return found, drafted


@attrs.frozen
class Noting(lmloom.Decoder):
    """Keeps the engine from copying a decoder's notes, and ends where its script does."""

    inner: object

    def choose(self, log_probs, generator):
        is_over = len(self.inner.chances) == len(self.inner.script)
        return log_probs.argmax(-1) if is_over else self.inner.choose(log_probs, generator)


@pytest.mark.parametrize("encoder", ["transformer", pytest.param("lstm", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.3}, {"json_schema": {"type": "integer", "maximum": 110_000}}],
)
def test_every_text_has_the_same_probability(encoder, options, monkeypatch):
    monkeypatch.setattr(Guesser, "rate", 0.99)  # So every draft is checked.
    model = scrambled(tiny("0110" * 50, tokenizer=LETTERS, encoder=ENCODERS[encoder]))
    plain, _ = chances_of(model, None, **options)
    found, drafted = chances_of(model, Repeating(), **options)
    assert sum(plain.values()) == pytest.approx(1)
    assert found == pytest.approx(plain, rel=1e-4)
    assert len(plain) > 10
    assert drafted > 10


# Drafters


@pytest.mark.parametrize(
    ("ids", "wanted"),
    [
        ([1, 2, 3, 4, 5, 1, 2, 3], [4, 5, 1, 2]),
        ([7, 1, 2, 3, 4, 8, 1, 2, 3, 5, 7, 1, 2, 3], [4, 8, 1, 2]),  # the longest
        ([1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3], [5, 1, 2, 3]),  # the latest
        ([1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 3, 9, 2, 3], []),
        ([1], []),
    ],
)
def test_lookup_copies_after_the_latest_of_the_longest_matches(ids, wanted):
    assert Lookup().draft(None, ids, None, 4) == wanted


def test_a_drafter_gets_the_hidden_state_that_chose_the_last_token():
    model, seen = model_of("transformer"), []
    plain = model.generate("the", max_tokens=30, seed=1)
    known = knowing(model, ["the"], [plain], 0.2)

    class Looking(lmloom.Drafter):
        cost = 0.0

        def draft(self, model, ids, hidden, count):
            seen.append((ids, hidden))
            return known.draft(model, ids, hidden, count)

    assert model.generate("the", max_tokens=30, seed=1, draft=Looking()) == plain
    assert len(seen) > 5
    for ids, hidden in seen:
        wanted = model.advance(torch.tensor([ids[:-1]]))[0][0, -1]
        torch.testing.assert_close(hidden, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["transformer", "windows", "lstm", "copying", "stranger"])
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9), st.booleans()), max_size=25))
def test_a_reader_has_the_logits_of_a_text_that_grows_and_is_cut(name, moves):
    model = scrambled(tiny(**MODELS[name] | {"model": MODELS[name].get("model", {})}))
    reader, ids = lmloom.Reader(model), [model.tokenizer.bos]
    for number, (cut, added, keep) in enumerate(moves):
        ids = [*ids[: max(len(ids) - cut, 1)], *(97 + (number + i) % 5 for i in range(added))]
        wanted = model.next_log_probs(bytes(ids[1:]).decode())
        found = reader.logits(ids, keep=keep).log_softmax(-1)
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_smaller_model_drafts_its_own_greedy_text_from_its_folder():
    model, small = model_of("transformer"), model_of("lstm")
    small.save("small")
    drafter = lmloom.Engine(model, draft="small").drafter.start(model)
    ids = [model.tokenizer.bos, *b"the"]
    for _ in range(3):
        ids.append(int(next_log_probs(small, ids).argmax()))
    assert drafter.draft(model, ids[:4], None, 3) == ids[4:]
    options = {"max_tokens": 30, "temperature": 0}
    assert model.generate("the", draft=small, **options) == model.generate("the", **options)


class Stray(lmloom.Drafter):
    def draft(self, model, ids, hidden, count):
        return [999]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"draft": "lokup"}, "The drafters are: lookup"),
        (lambda: {"draft": scrambled(tiny(tokenizer=LETTERS))}, "has other tokens"),
        (lambda: {"draft": scrambled(tiny(**MASKED))}, "does not predict the next token"),
        (lambda: {"draft": {"type": "lookup", "shortest": 0}}, "shortest"),
        (lambda: {"draft": "lookup", "decoder": "beam"}, "Beam does not write token by token"),
        (lambda: {"draft": Stray()}, "Stray drafted 999"),
    ],
)
def test_a_wrong_draft_is_refused(options, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        model_of("transformer").generate("a", seed=0, max_tokens=9, **options())


def test_the_commands_take_a_draft(cli):
    model_of("transformer").save("model")
    command = "generate", "model", "--prompt", "ab ab ab ab", "--seed", 1, "--json"
    assert cli(*command, "--draft", "lookup") == cli(*command, "--draft", "model/") == cli(*command)


# A decoder with a loop of its own


@attrs.frozen
class Backwards(Greedy):
    """Writes the prompt backwards, and then random letters."""

    def write(self, model, ids, max_tokens, generator):
        assert not model.training
        assert not torch.is_grad_enabled()
        yield from ids[:0:-1]
        while True:
            yield 97 + torch.randint(26, (), generator=generator)


def test_a_loop_of_its_own_is_stopped_spelled_seeded_and_streamed_by_the_core():
    model, options = scrambled(tiny(**MASKED)).train(), {"decoder": Backwards(), "seed": 1}
    first, second = model.generate(["abc", "xy"], max_tokens=9, **options)
    assert (first.text[:3], len(first.text), first.finish) == ("cba", 9, "length")
    assert "".join(model.stream("xy", max_tokens=9, **options)) == second.text
    stopped = model.generate("abcd", stop="ba", **options)
    assert (stopped.text, stopped.finish) == ("dc", "stop")
    assert model.generate("abc", max_tokens=0, **options).text == ""


def test_a_loop_of_its_own_shares_an_engine_and_refuses_what_it_would_ignore():
    model = model_of("transformer")
    engine = lmloom.Engine(model)
    own = engine.submit("abc", decoder=Backwards(), max_tokens=3)
    usual = engine.submit("abc", max_tokens=9, seed=1)
    while engine.step():
        pass
    assert (own.result().text, usual.result()) == (
        "cba",
        model.generate("abc", max_tokens=9, seed=1),
    )
    with pytest.raises(lmloom.LmloomError, match="Regex would do nothing"):
        model.generate("a", decoder=Backwards(), regex="a+")
