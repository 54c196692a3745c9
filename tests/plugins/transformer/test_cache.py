"""Small caches: a window's ring, a latent, and keys that are shared, beside whole passes."""

import random

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import lmloom
from lmloom_transformer import Attention, AttentionMod, DotProduct, Positions, Transformer
from support import (
    COMPILES,
    assert_same_weights,
    counted_passes,
    random_ids,
    scrambled,
    tiny,
    train,
)

# Three parts as a stranger would write them


@attrs.frozen
class Stranger(Attention):
    honours = ("positions", "documents", "capacity")

    module: str = "KeysAsValues"
    window: int | None = None
    mods: tuple[AttentionMod, ...] = ()

    def build(self, blueprint, transformer):
        return globals()[self.module](blueprint, transformer, window=self.window, mods=self.mods)


class KeysAsValues(nn.Module):
    def __init__(self, blueprint, transformer, **options):
        super().__init__()
        self.attend = DotProduct(blueprint, transformer, **options)
        self.query, self.shared, self.output = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, layout, cache):
        q, kv = self.query(x).unflatten(-1, (2, 8)), self.shared(x)
        heads, cache = self.attend(q, kv, None, x, layout, cache, expand=self.expand)
        return self.output(heads.flatten(2)), cache

    def expand(self, kv):
        return kv.unflatten(-1, (2, 8)), kv.unflatten(-1, (2, 8))


class Compressed(KeysAsValues):
    def __init__(self, blueprint, transformer, **options):
        super().__init__(blueprint, transformer, **options)
        self.shared, self.up = nn.Linear(16, 5), nn.Linear(5, 32)

    def expand(self, latent):
        return self.up(latent).unflatten(-1, (2, 2, 8)).unbind(2)


class CrossLayer(nn.Module):
    def __init__(self, blueprint, transformer, **options):
        super().__init__()
        self.attend = DotProduct(blueprint, transformer, share="pair", **options)
        self.query, self.output = nn.Linear(16, 16), nn.Linear(16, 16)
        self.maps = nn.ModuleList([] if blueprint.layer % 2 else [nn.Linear(16, 16) for _ in "kv"])

    def forward(self, x, layout, cache):
        k, v = [linear(x).unflatten(-1, (2, 8)) for linear in self.maps] or (None, None)
        heads, cache = self.attend(self.query(x).unflatten(-1, (2, 8)), k, v, x, layout, cache)
        return self.output(heads.flatten(2)), cache


@attrs.frozen
class ByPlace(AttentionMod):
    """Its table has no row for a position that no token can have."""

    def score_bias(self, b, h, q_idx, kv_idx):
        return nn.functional.embedding(kv_idx, torch.arange(512.0).sin()[:, None])[..., 0]


@attrs.frozen
class SharpQueries(AttentionMod):
    def qkv_mod(self, q, k, v, x, layout):
        return q * (layout.positions[..., None, None] + 2).log(), k, v


@attrs.frozen
class GatedValues(AttentionMod):
    def qkv_mod(self, q, k, v, x, layout):
        return q, k * x[..., :1, None].sigmoid(), v * x[..., 1:2, None].sigmoid()


@attrs.frozen
class Smear(AttentionMod):
    def softmax(self, scores):
        return (scores + nn.functional.pad(scores.nan_to_num(neginf=0), (1, -1))).softmax(-1)


@attrs.frozen
class Fading(Positions):
    def qkv_mod(self, q, k, v, x, layout):
        fade = 0.98 ** layout.positions[..., None, None]
        return q * fade, k / fade, v


KINDS = {
    "multi-head": lambda **options: lmloom.get("attention", "multi-head")(kv_heads=1, **options),
    "latent": lambda **options: lmloom.get("attention", "latent")(**options),
    "keys as values": lambda **options: Stranger("KeysAsValues", **options),
    "compressed": lambda **options: Stranger("Compressed", **options),
    "cross-layer": lambda **options: Stranger("CrossLayer", **options),
}
FLOATS = {  # that two layers cache for a token
    "multi-head": 2 * (8 + 8),
    "latent": 2 * (8 + 4),
    "keys as values": 2 * 16,
    "compressed": 2 * 5,
    "cross-layer": 16 + 16,
}
EACH_KIND = pytest.mark.parametrize("kind", KINDS)
MODS = [ByPlace(), SharpQueries(), GatedValues(), lmloom.get("attention_mod", "sinks")()]


def model_of(kind, context=64, encoder=(), tables=(), **options):
    encoder = {"attention": KINDS[kind](**options), **dict(encoder)}
    return scrambled(tiny(encoder=encoder, model={"context": context}, **dict(tables)))


def held_bytes(state):
    """With all the memory that its views keep alive."""
    return sum(x.untyped_storage().nbytes() for x in tree_leaves(state) if x.is_floating_point())


@EACH_KIND
@settings(max_examples=15)
@given(
    window=st.sampled_from([None, 1, 4, 7]),
    positions=st.sampled_from(["rotary", "alibi", Fading(), ["rotary", "none"]]),
    mods=st.lists(st.sampled_from(MODS), max_size=2, unique=True),
    sizes=st.lists(st.sampled_from([1, 1, 2, 3, 9]), min_size=2, max_size=6),
    fixed=st.booleans(),
)
@torch.no_grad()
def test_parts_equal_one_pass(kind, window, positions, mods, sizes, fixed):
    model = model_of(kind, encoder={"positions": positions}, window=window, mods=tuple(mods))
    ids, state, outputs, length = random_ids(2, sum(sizes)), None, [], 0
    for part in ids.split(sizes, 1):
        length += part.shape[1]
        layout = lmloom.Layout(capacity=length + length % 3 if fixed and state else None)
        hidden, state = model.advance(part, state, layout)
        outputs.append(hidden)
    assert_close(torch.cat(outputs, 1), model.advance(ids)[0], atol=1e-4, rtol=0)


@EACH_KIND
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("mod", [ByPlace(), Smear()], ids=["by place", "by neighbour"])
@torch.no_grad()
def test_rows_at_different_positions_take_several_tokens_at_once(kind, window, mod):
    def stacked(*rows):
        whole = rows[0].new_zeros(
            len(rows), *map(max, zip(*(row.shape[1:] for row in rows), strict=True))
        )
        for place, row in zip(whole, rows, strict=True):
            place[tuple(map(slice, row.shape[1:]))] = row[0]
        return whole

    model, ids, lengths = model_of(kind, window=window, mods=(mod,)), random_ids(3, 30), [2, 5, 13]
    states = [model.advance(ids[row, None, :n])[1] for row, n in enumerate(lengths)]
    state, whole, start = tree_map(stacked, *states), model.advance(ids)[0], 0
    for size in (2, 1, 7, 1):
        places = (
            torch.arange(3)[:, None],
            torch.tensor(lengths)[:, None] + start + torch.arange(size),
        )
        hidden, state = model.advance(ids[places], state, lmloom.Layout(capacity=32))
        assert_close(hidden, whole[places], atol=1e-4, rtol=0)
        start += size


@EACH_KIND
@pytest.mark.parametrize("mods", [(), (SharpQueries(),)])
@torch.no_grad()
def test_the_cache_holds_what_the_method_says(kind, mods):
    ids, bytes_a_token = random_ids(1, 40), 4 * FLOATS[kind]
    _, state = model_of(kind, mods=mods).advance(ids)
    assert held_bytes(state) == 40 * bytes_a_token
    model, state = model_of(kind, window=6, mods=mods), None
    for size, capacity in [(40, None), (1, None), (9, None), (1, 64), (9, 64)]:
        _, state = model.advance(ids[:, :size], state, lmloom.Layout(capacity=capacity))
        assert held_bytes(state) == 6 * bytes_a_token


@pytest.mark.parametrize("kind", ["multi-head", "latent"])
@pytest.mark.parametrize(("window", "tokens", "counts"), [(None, 16, 1), (6, 6, 3)])
def test_the_cost_has_the_bytes_of_the_cache(kind, window, tokens, counts):
    cost = lmloom.cost(tiny(encoder={"attention": KINDS[kind](window=window)}), context=16)
    assert cost["cache_bytes"] == 4 * tokens * FLOATS[kind] + 8 * counts


@torch.no_grad()
def test_two_continuations_of_one_ring_leave_each_other_alone():
    model, ids = model_of("multi-head", window=4), random_ids(1, 12)
    _, state = model.advance(ids[:, :9])
    for other in (ids[:, :1], ids[:, :3]):
        model.advance(other, state)
    assert_close(model.advance(ids[:, 9:], state)[0], model.advance(ids)[0][:, 9:])


def test_a_ring_knows_its_place_without_positions():
    blueprint = lmloom.Blueprint(width=8, context=8, vocab_size=5)
    attend = DotProduct(blueprint, Transformer(width=8, heads=2), window=3)
    x, cache, outputs = torch.randn(1, 12, 2, 4), None, []
    for part in x.split([5, 1, 4, 2], 1):
        heads, cache = attend(part, part, part, None, lmloom.Layout(), cache)
        outputs.append(heads)
    assert_close(torch.cat(outputs, 1), attend(x, x, x, None, lmloom.Layout(), None)[0])


@EACH_KIND
def test_a_stored_tensor_gives_what_its_keys_and_values_give(kind):
    @attrs.frozen
    class Copies(AttentionMod):  # So the cache has to hold them.
        def qkv_mod(self, q, k, v, x, layout):
            return q, k.clone(), v.clone()

    small, plain, ids = model_of(kind), model_of(kind, mods=(Copies(),)), random_ids(2, 9)
    plain.load_state_dict(small.state_dict())
    assert_close(small.advance(ids)[0], plain.advance(ids)[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda attend, x: attend(x, x, None, x, lmloom.Layout(), None),
        lambda attend, x: attend(x, None, None, x, lmloom.Layout(), None),
        lambda attend, x: attend(x, x, x, x, lmloom.Layout(), None, expand=lambda kv: (kv, kv)),
    ],
)
@pytest.mark.parametrize("share", [None, "pair"])
def test_a_wrong_call_is_refused(call, share):
    blueprint = lmloom.Blueprint(width=8, context=8, vocab_size=5)
    attend = DotProduct(blueprint, Transformer(width=8, heads=2), share=share)
    with pytest.raises(lmloom.LmloomError, match=r"`k` alone with|no earlier layer"):
        call(attend, torch.zeros(1, 3, 2, 4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["keys as values", "compressed", "cross-layer"])
def test_recomputing_changes_no_gradient(kind):
    models = []
    for recompute in (False, True):
        models.append(
            train(tiny(encoder={"attention": KINDS[kind]()}, train={"recompute": recompute}))
        )
    assert_same_weights(*models)


@COMPILES
@pytest.mark.slow
@EACH_KIND
def test_the_compiler_takes_it_as_one_graph(kind):
    model, inputs = model_of(kind, window=4, mods=(SharpQueries(),)), torch.randn(2, 9, 16)
    torch.compiler.reset()
    compiled = torch.compile(model.encoder, fullgraph=True, backend="eager")
    assert_close(*(run(inputs, lmloom.Layout(), None) for run in (compiled, model.encoder)))


# Through the engine


def writer(kind, context=64, direction="causal", window=5):
    encoder = {
        "positions": ["alibi", "alibi"] if kind == "multi-head" else "rotary",
        "direction": direction,
    }
    model = model_of(kind, context, encoder, window=window, mods=(ByPlace(),))
    model.head.bias.data[model.tokenizer.eos] = -30
    return model


@torch.no_grad()
def whole_pass(model, prompt, answer):
    ids = torch.tensor([[model.tokenizer.bos, *prompt, *answer]])
    hidden, _ = model.advance(ids, None, lmloom.Layout(prefix=torch.tensor([len(prompt) + 1])))
    return model.log_probs(hidden[0, len(prompt) :])


@pytest.mark.parametrize(
    ("kind", "direction"),
    [*((kind, "causal") for kind in KINDS), ("multi-head", "prefix"), ("latent", "prefix")],
)
def test_rows_that_fork_end_and_join_get_their_own_distributions(kind, direction):
    model, draw = writer(kind, direction=direction), random.Random(0).choice
    prompts = [b"to", b"an owl hoots at the moon", b"four", b"a dog"]
    frontier = lmloom.Frontier(model, [[*prompt] for prompt in prompts], 12, rows=3)
    while live := frontier.live:
        wanted = torch.stack([whole_pass(model, row.prompt_ids, row.ids)[-1] for row in live])
        assert_close(frontier.log_probs(), wanted, atol=1e-4, rtol=0)
        parents = [i for i in range(len(live)) for _ in range(draw([1] * 8 + [0, 2]))][:6]
        frontier.advance(frontier.extend(parents, [draw(range(97, 123)) for _ in parents]))


@EACH_KIND
@pytest.mark.parametrize("window", [None, 5])
def test_steps_share_a_batch_and_are_replayed(kind, window, monkeypatch):
    model, passes = writer(kind, window=window), counted_passes(monkeypatch)
    for _ in range(2):
        passes.clear()
        answers = model.generate(["the", "an owl"], max_tokens=20, temperature=0)
    prompts = [(1, 4), (1, 7)] if window else [(1, 4 + 7)]  # A ring cannot be cut into two.
    assert passes == [*prompts, (2, 1), (2, 1)]
    for prompt, answer in zip([b"the", b"an owl"], answers, strict=True):
        assert whole_pass(model, prompt, answer.ids)[:-1].argmax(-1).tolist() == [*answer.ids]


@EACH_KIND
def test_a_second_turn_goes_on_from_the_ring(kind, monkeypatch):
    model, ids = writer(kind), [*b"a"]
    engine, passes = lmloom.Engine(model), counted_passes(monkeypatch)
    for turn, added in enumerate([b"n owl hoots at the moon", b"so", b""]):
        request = engine.submit(ids, max_tokens=2 + 4 * turn, temperature=0)
        passes.clear()
        while engine.step():
            pass
        assert not turn or passes[0][1] < len(ids)
        answer = request.result().ids
        assert whole_pass(model, ids, answer)[:-1].argmax(-1).tolist() == [*answer]
        ids = [*ids, *answer, *added]


@pytest.mark.slow
def test_a_capacity_grows_until_it_holds_the_window():
    model = writer("multi-head", context=512, window=350)
    frontier, found = model.frontier(["the"], 420), []
    while (last := frontier.live[0]).length < 419:
        found.append(frontier.log_probs()[0])
        frontier.advance(frontier.extend([0], [97 + last.length % 11]))
    assert_close(torch.stack(found), whole_pass(model, b"the", last.ids)[:-1], atol=1e-4, rtol=0)


@attrs.frozen
class FirstKeyApart(AttentionMod):
    """It goes by the place of a key among the scores, as blocks and sinks do."""

    def softmax(self, scores):
        return torch.cat([scores[..., :1] + 3, scores[..., 1:]], -1).softmax(-1)


@EACH_KIND
def test_a_softmax_of_your_own_finds_each_packed_text_at_its_first_key(kind):
    model, ids = model_of(kind, mods=(FirstKeyApart(),)), torch.arange(12)[None]
    layout = lmloom.Layout(documents=torch.tensor([[0] * 5 + [1] * 7]))
    with lmloom.inference(model):
        alone = torch.cat([model.advance(part)[0] for part in ids.split([5, 7], 1)], 1)
        assert_close(model.advance(ids, None, layout)[0], alone, atol=1e-4, rtol=1e-4)
