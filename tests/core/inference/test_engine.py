"""Batched, cached and replayed generation. The oracle is one plain pass over each context."""

import collections
import random

import attrs
import pytest
import torch
from torch import nn

import lmloom
from lmloom._inference.kv_cache import KVCache
from lmloom_transformer import FeedForward
from support import (
    ENCODERS,
    OPEN_TRANSFORMERS,
    counted_passes,
    next_log_probs,
    scrambled,
    slow_except,
    tiny,
    without_kernels,
)


class Averaging(nn.Module):
    """Its state grows, is changed in place, and holds one position for all rows."""

    def __init__(self, options):
        super().__init__()
        self.linear, self.options = nn.Linear(16, 16), options

    def forward(self, x, layout, state):
        self.options.reads.append(x.shape[:2])
        state = state or {"past": x[:, :0], "place": 0}
        state["past"] = torch.cat([state["past"], x], 1)
        counts = torch.arange(state["place"], state["place"] + x.shape[1])[:, None] + 1
        state["place"] += x.shape[1]
        means = state["past"].cumsum(1)[:, -x.shape[1] :] / counts
        return self.linear(x + means), state if self.options.stateful else None


@attrs.frozen
class Undeclared(lmloom.Encoder):
    """An encoder that honours nothing."""

    width: int = 16
    stateful: bool = True
    reads: list = attrs.field(factory=list, init=False, eq=False)

    def build(self, blueprint):
        return Averaging(self)


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(16, 16)

    def forward(self, x, layout):
        chosen, outputs = x[..., 0] > 0, x @ self.expert.weight
        outputs[chosen] = self.expert(x[chosen])
        return outputs


@attrs.frozen
class Routed(FeedForward):
    """Its shapes depend on its inputs, and it reads a weight for itself."""

    def build(self, blueprint):
        return Routing()


MODELS = {
    **{name: {"encoder": encoder} for name, encoder in (ENCODERS | OPEN_TRANSFORMERS).items()},
    "rnn": {"encoder": {"type": "rnn", "width": 16}},
    "llama": {
        "encoder": {
            "norm": "rms",
            "attention": {"kv_heads": 1},
            "feed_forward": {"gated": True, "activation": "silu"},
        }
    },
    "n-grams": {"model": {"embedding": "n-gram"}},
    "routed": {"encoder": {"feed_forward": Routed()}},
    "undeclared": {"encoder": Undeclared()},
    "stateless": {"encoder": Undeclared(stateful=False)},
}
PROMPTS = ["the", "", "a dog barks", "the", "an owl hoots at the moon", "b"]


def built(name, context=64):
    model = scrambled(
        tiny(**MODELS[name] | {"model": {"context": context, **MODELS[name].get("model", {})}})
    )
    model.head.bias.data[model.tokenizer.eos] = -30
    return model


def plain(model, hypothesis):
    return next_log_probs(model, [model.tokenizer.bos, *hypothesis.prompt_ids, *hypothesis.ids])


def assert_any_search_is_right(model, draw, rows=None, max_tokens=14):
    """Rows fork, end and join at the whim of `draw`."""
    frontier = lmloom.Frontier(model, [[*p.encode()] for p in PROMPTS], max_tokens, rows=rows)
    seen = set()
    while live := frontier.live:
        seen |= {each.prompt for each in live}
        wanted = torch.stack([plain(model, each) for each in live])
        torch.testing.assert_close(frontier.log_probs(), wanted, atol=1e-4, rtol=0)
        parents = [i for i in range(len(live)) for _ in range(draw([1] * 12 + [0, 2]))][:12]
        frontier.advance(frontier.extend(parents, [draw(range(97, 123)) for _ in parents]))
    assert len(seen) == len(PROMPTS)


@pytest.mark.parametrize("name", MODELS)
def test_a_row_gets_its_own_distribution_in_any_batch(name):
    assert_any_search_is_right(built(name), random.Random(name).choice, rows=4)


@pytest.mark.parametrize("name", slow_except(MODELS, "gru", "undeclared"))
def test_it_does_so_too_when_longer_prompts_wait_for_the_shorter(name):
    assert_any_search_is_right(built(name), random.Random(name).choice)


def test_a_step_leaves_no_tensor_on_another_device():
    """The meta device stands in for a GPU."""
    for name in ("transformer", "windows", "scores", "n-grams"):
        cache = KVCache(built(name).to("meta"), stepping="capacity")
        cache._verdicts.packs = name in ("transformer", "scores")  # No probe works without values.
        rows = [cache.start([1] * size) for size in (2, 5)]
        with torch.no_grad():
            for _ in range(4):
                assert cache.logits(rows).is_meta
                rows = [row.then(7, 20) for row in (rows[0], *rows)]


def test_it_is_so_with_no_kernels_too():
    with without_kernels():
        assert_any_search_is_right(built("llama"), lambda choices: choices[0], rows=9)


@pytest.mark.parametrize("name", ["learned", "lstm", "undeclared"])
def test_rows_outgrow_the_window_each_at_its_own_time(name):
    model, options = built(name, context=16), {"max_tokens": 40, "temperature": 0}
    for prompt, found in zip(PROMPTS, model.generate(PROMPTS, **options), strict=True):
        assert found == model.generate(prompt, **options)


def test_the_cache_grows_past_its_first_capacity_and_is_seldom_copied(monkeypatch):
    model, capacities, advance = built("llama", context=1024), set(), lmloom.Model.advance
    model.generate("a", max_tokens=1)  # The probe has a cache of its own.

    def noting(model, ids, state=None, layout=None):
        capacities.add(layout and layout.capacity)
        return advance(model, ids, state, layout)

    monkeypatch.setattr(lmloom.Model, "advance", noting)
    frontier = model.frontier(["the"], 700)
    while (last := frontier.live[0]).length < 699:
        frontier.log_probs()
        frontier.advance(frontier.extend([0], [97 + last.length % 7]))
    torch.testing.assert_close(frontier.log_probs()[0], plain(model, last), atol=1e-4, rtol=0)
    assert capacities == {None, 320, 704}


def test_a_free_slot_never_runs_past_the_table_of_positions():
    model = built("learned", context=16)
    engine, options = lmloom.Engine(model), {"max_tokens": 12, "temperature": 0}
    for prompt in "abcde":
        engine.submit(prompt, **options)
    for _ in range(4):  # From here on four of the five slots are in use.
        while engine.step():
            pass
        requests = [engine.submit(prompt, **options) for prompt in "abcd"]
    while engine.step():
        pass
    assert [each.result() for each in requests] == model.generate([*"abcd"], **options)


def test_replayed_steps_run_no_python_unless_a_hook_watches(monkeypatch):
    model, calls = built("transformer"), collections.Counter()
    passes = counted_passes(monkeypatch)
    replayed = model.generate("the", max_tokens=30, temperature=0)
    assert len(passes) == 3 + 5 + 2  # The first call also proves its steps, and their replay.
    assert model.generate("a dog", max_tokens=30, temperature=0)
    assert len(passes) == 10 + 3
    model.encoder.layers[1].register_forward_hook(lambda *_: calls.update(["hook"]))
    assert model.generate("the", max_tokens=30, temperature=0) == replayed
    assert calls["hook"] == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in MODELS if n not in ("routed", "undeclared", "stateless")]
)
def test_our_own_models_pass_every_proof(name, monkeypatch):
    model, passes = built(name), counted_passes(monkeypatch)
    for _ in range(2):
        passes.clear()
        model.generate(["the", "an owl"], max_tokens=20, temperature=0)
    packs = name in ("transformer", "learned", "scores", "latent", "stream", "llama")
    assert passes == [*([(1, 4 + 7)] if packs else [(1, 4), (1, 7)]), (2, 1), (2, 1)]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("name", ["transformer", "undeclared"])
def test_a_prompt_is_read_once_and_in_one_pass_for_all_its_samples(name, seed):
    model, shapes = built(name), []
    model.encoder.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape[:2]))
    model.generate(["a dog barks"] * 70 + ["the"] * 3, max_tokens=3, seed=seed)
    assert sorted(shape for shape in shapes if shape[1] > 1) == [(1, 4), (1, 12)]


@pytest.mark.parametrize("seed", [None, 1])
def test_uneven_prompts_take_no_more_steps_than_even_ones(seed):
    model, times = built("transformer"), []
    model.encoder.register_forward_pre_hook(lambda _, given: times.append(given[0].shape[1]))
    model.generate(["x" * size for size in (1, 9, 30)], max_tokens=5, seed=seed)
    assert times == [2, 10, 31, 1, 1, 1, 1]


def test_without_capacity_uneven_prompts_still_share_their_steps():
    model, times = built("undeclared"), []
    model.encoder.register_forward_pre_hook(lambda _, given: times.append(given[0].shape[1]))
    model.generate(["x" * size for size in (1, 2, 4)], max_tokens=9, temperature=0)
    assert times.count(1) == 8 + 3


def multinomial(self, log_probs, generator):
    return torch.multinomial(log_probs.exp(), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("base", [None, "greedy", "sampling"])
@pytest.mark.parametrize("name", ["transformer", "undeclared"])
def test_a_seeded_prompt_gets_the_same_text_in_any_batch(name, base):
    """With a `base`, the decoder is a subclass that has a `choose` of its own."""
    model, options = built(name), {"max_tokens": 4, "seed": 3}
    if base:
        mine = type("Mine", (lmloom.get("decoder", base),), {"choose": multinomial})
        options |= {"decoder": mine(top_k=1) if base == "sampling" else mine()}
    first, *others, copy, last = model.generate(["the", "", "a dog", "the", "b"], **options)
    assert [first, *others, last] == [
        model.generate(p, **options) for p in ("the", "", "a dog", "b")
    ]
    assert model.generate(["the", "the"], **options) == [first, copy]
    assert first != copy


def test_prompts_do_not_share_their_random_numbers():
    found = built("transformer").generate([*"abcdefgh"], max_tokens=2, seed=0, temperature=1e6)
    assert len({generation.ids for generation in found}) == 8


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"temperature": 0}])
def test_a_model_that_gives_nan_writes_nothing(options):
    model = built("transformer")
    model.head.bias.data[0] = torch.nan
    with pytest.raises(lmloom.LmloomError, match="probabilities are nan"):
        model.generate(["a", "b"], **options)


def test_a_frontier_keeps_to_its_rows_with_any_encoder():
    frontier = lmloom.Frontier(built("undeclared"), [[97]] * 5, 1, rows=2)
    assert [hypothesis.prompt for hypothesis in frontier.live] == [0, 1]
    frontier.advance([])
    assert [hypothesis.prompt for hypothesis in frontier.live] == [2, 3]


def test_more_prompts_than_rows_are_all_answered_by_a_beam():
    model, options = built("gru"), {"decoder": "beam", "width": 2, "max_tokens": 3}
    assert model.generate(PROMPTS * 11, **options) == model.generate(PROMPTS, **options) * 11
    assert model.generate([]) == []


@attrs.frozen
class Reconsidering(lmloom.Decoder):
    """Once the search is over, it yields a worse answer before the best."""

    def choose(self, log_probs, generator):
        return log_probs.argmax(-1)

    def search(self, frontier, generator):
        children = frontier.extend([0, 0], frontier.log_probs()[0].topk(2).indices)
        frontier.advance([])
        yield from reversed(children)


def test_the_last_hypothesis_of_a_search_is_the_answer_in_a_stream_too():
    model = built("transformer")
    found = "".join(model.stream("the", decoder=Reconsidering(), max_tokens=1))
    assert found == model.generate("the", temperature=0, max_tokens=1).text


def test_a_stream_may_be_read_in_and_out_of_inference_mode():
    model = built("llama")
    with torch.inference_mode():
        stream = model.stream("the", max_tokens=40, seed=0)
        pieces = [next(stream) for _ in range(4)]
    assert "".join([*pieces, *stream]) == model.generate("the", max_tokens=40, seed=0).text


@attrs.frozen
class Hesitant(lmloom.Decoder):
    """Greedy, but it yields before it advances, and twice."""

    def choose(self, log_probs, generator):
        return log_probs.argmax(-1)

    def search(self, frontier, generator):
        while frontier.live:
            chosen = frontier.extend([0], self.choose(frontier.log_probs(), None).tolist())
            yield from chosen * (1 + chosen[0].length % 2)
            frontier.advance(chosen)
            yield from chosen * (chosen[0].length % 3)


@pytest.mark.parametrize("name", ["llama", "gru", "undeclared"])
def test_each_request_gets_what_it_would_alone(name):
    model, asked, streamed = built(name), {}, collections.defaultdict(str)
    engine = lmloom.Engine(model, rows=4)
    kinds = [
        {"seed": 1},
        {"seed": 1},
        {"decoder": "beam"},
        {"decoder": Hesitant()},
        {"seed": 2, "top_k": 5},
    ]
    for number, prompt in enumerate(PROMPTS * 2):
        options = kinds[number % len(kinds)] | {"max_tokens": 2 * number}
        asked[engine.submit(prompt, **options)] = model.generate(prompt, **options)
        for request, text in engine.step().items():
            streamed[request] += text
    while written := engine.step():
        assert len(written) <= 4
        for request, text in written.items():
            streamed[request] += text
    for request, alone in asked.items():
        assert (request.done, request.result(), streamed[request]) == (True, alone, alone.text)


@pytest.mark.parametrize("context", [16, 64])
@pytest.mark.parametrize("name", ["llama", "windows", "n-grams", "lstm", "undeclared", "stateless"])
def test_a_text_that_goes_on_from_the_last_is_not_read_again(name, context):
    model, fresh, times = built(name, context), built(name, context), []
    model.encoder.register_forward_pre_hook(lambda _, given: times.append(given[0].shape[1]))
    engine, ids, options = lmloom.Engine(model), [*b"the dog"], {"max_tokens": 5, "seed": 0}
    for read, kept, added in ((8, 5, b"and"), (4, 2, b"~~~"), (5, 5, b"or"), (3, 0, b"")):
        request, times[:] = engine.submit(ids, **options), []
        while engine.step():
            pass
        answer = request.result()
        assert answer == fresh.generate([ids], **options)[0]
        assert times[0] == read or name == "stateless" or context == 16
        ids = [*ids, *answer.ids[:kept], *added]


def finished(engine, *prompts, **options):
    requests = [engine.submit(ids, max_tokens=4, temperature=0, **options) for ids in prompts]
    while engine.step():
        pass
    return requests


@pytest.mark.parametrize("name", ["llama", "windows", "n-grams", "lstm", "undeclared"])
def test_texts_that_ran_together_go_on_from_their_ends_or_their_reusable_starts(name):
    model, prompts = built(name, 64), [[*b"the dog barks"], [*b"an owl hoots at it"]]
    engine = lmloom.Engine(model, cache_bytes=2**20)
    answers = [request.result().ids for request in finished(engine, *prompts, reusable=6)]
    later = [[*ids, *answer, *b"and"] for ids, answer in zip(prompts, answers, strict=True)]
    later += [[*ids[:6], *b"~~~"] for ids in prompts]
    later += [prompts[0], [*prompts[0], 1], [*b"the cat"]]
    requests = finished(engine, *later)
    assert [request.cached_tokens for request in requests] == [17, 22, 7, 7, 14, 7, 0]
    assert [r.result() for r in requests] == model.generate(later, max_tokens=4, temperature=0)


def test_the_least_recently_used_states_go_beyond_the_budget():
    model, prompts = built("lstm", 64), [[letter] * 5 for letter in b"abcd"]
    size = 4 * (2 * 2 * 16 + 257)  # Two layers have two vectors each, and there are the logits.
    engine = lmloom.Engine(model, cache_bytes=6 * size)  # A request leaves two states.
    for number in (0, 1, 2, 0, 3):
        finished(engine, prompts[number])
    assert [request.cached_tokens for request in finished(engine, *prompts)] == [6, 0, 6, 6]


class Hasty(Averaging):
    """It is right for a whole text and for single steps, and forgets its state otherwise."""

    def forward(self, x, layout, state):
        return super().forward(x, layout, state if x.shape[1] == 1 else None)


def test_an_encoder_that_cannot_resume_reads_each_prompt_whole(monkeypatch):
    monkeypatch.setattr(Undeclared, "build", lambda self, blueprint: Hasty(self))
    model, ids = scrambled(tiny(model={"context": 64}, encoder=Undeclared())), [*b"the dog barks"]
    engine = lmloom.Engine(model)
    for prompt in (ids, ids * 2):
        (request,) = finished(engine, prompt, reusable=6)
        (wanted,) = model.generate([prompt], max_tokens=4, temperature=0)
        assert (request.result(), request.cached_tokens) == (wanted, 0)


@attrs.frozen
class Failing(lmloom.Processor):
    def adjust_logits(self, logits, hypotheses):
        return logits if hypotheses[0].length < 2 else 1 / 0


def test_a_request_that_fails_or_is_cancelled_frees_its_row_and_harms_no_other():
    model, options = built("transformer"), {"max_tokens": 9, "temperature": 0}
    engine = lmloom.Engine(model, rows=3)
    failing = engine.submit("a", processors=[Failing()], **options)
    cancelled, going, waiting = (engine.submit(prompt, **options) for prompt in ("b", "c", [100]))
    assert [*engine.step()] == [failing, cancelled, going]
    engine.cancel(cancelled)
    engine.cancel(cancelled)
    assert [*engine.step()] == [failing, going, waiting]
    while engine.step():
        pass
    assert [going.result(), waiting.result()] == model.generate(["c", "d"], **options)
    assert cancelled.done
    assert len(cancelled.result().ids) == 1
    with pytest.raises(ZeroDivisionError):
        failing.result()
    with pytest.raises(ZeroDivisionError):
        list(model.stream("a", processors=[Failing()]))
    with pytest.raises(lmloom.LmloomError, match="has the id 257, and there are 257"):
        engine.submit([1, 257])


def test_a_seed_is_a_whole_number():
    with pytest.raises(lmloom.LmloomError, match="seed must be a whole number"):
        lmloom.build(tiny()).generate("a", seed=1.5)


class Leaking(nn.Module):
    def forward(self, x, layout):
        return x + x.cumsum(1) / 9 if layout.documents is not None else x


class Mixing(lmloom.Regularizer):
    """Where there are documents, it lets them see each other."""

    sites = ("embedding",)

    def build(self, site, width):
        return Leaking()


@pytest.mark.parametrize(
    ("tables", "packs"),
    [
        ({}, True),
        ({"encoder": ENCODERS["learned"]}, True),
        ({"encoder": OPEN_TRANSFORMERS["latent"]}, True),
        ({"encoder": OPEN_TRANSFORMERS["scores"]}, True),
        ({"encoder": OPEN_TRANSFORMERS["windows"]}, False),
        ({"encoder": OPEN_TRANSFORMERS["hybrid"]}, False),
        ({"regularizer": [Mixing()]}, False),
    ],
)
def test_uneven_prompts_share_a_pass_if_that_changes_nothing(tables, packs, monkeypatch):
    model, prompts = scrambled(tiny(**tables)), ["a", "the", "an owl", "it"]
    model.generate(prompts, max_tokens=1)
    passes = counted_passes(monkeypatch)
    frontier = lmloom.Frontier(model, [[*prompt.encode()] for prompt in prompts], 3, rows=4)
    frontier.log_probs()
    assert passes == ([(1, 16)] if packs else [(1, 2), (1, 4), (1, 7), (1, 3)])
    frontier.advance(frontier.extend(range(4), b"wxyz"))
    for found, prompt, added in zip(frontier.log_probs(), prompts, b"wxyz", strict=True):
        wanted = next_log_probs(model, [model.tokenizer.bos, *prompt.encode(), added])
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
