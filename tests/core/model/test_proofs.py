"""The fast paths of inference on other people's parts, beside plain passes."""

import random
import types

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmloom
import lmloom.testing
from lmloom._model.kernels import NoKernels
from lmloom_kernels.backends import LLVM
from lmloom_transformer import AttentionMod, FeedForward
from support import counted_passes, next_log_probs, scrambled, slow, tiny, train

native = pytest.mark.skipif(not LLVM().suits(torch.device("cpu")), reason="has no kernels here")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # in `make_dual`

TOKENS = [*b"a dog barks at me"]


class Block(nn.Module):
    def __init__(self, function, width):
        super().__init__()
        self.function, self.calls, self.notes = function, 0, types.SimpleNamespace(calls=0)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x, layout):
        return self.function(self, x)


@attrs.frozen
class Foreign(FeedForward):
    """The function that `name` names, with two linear maps to use."""

    name: str = "chunk"

    def build(self, blueprint):
        return Block(FUNCTIONS[self.name], blueprint.width)


def chunk(self, x):
    u, v = self.up(x).chunk(2, -1)
    return u * self.down(v).sigmoid()


def straight_through(self, x):
    y = self.down(self.up(x)[..., : x.shape[-1]])
    y.data = y.data.round()
    return y


def cached(self, x):
    if not hasattr(self, "ramp"):
        self.ramp = torch.linspace(0, 1, x.shape[-1], device=x.device)
    return self.down(x) * self.ramp


def counter(self, x):
    self.calls += 1
    return self.down(x) * (self.calls > 14)


def counter_in_an_object(self, x):
    self.notes.calls += 1
    return self.down(x) * (self.notes.calls > 14)


CALLS = 0


def global_counter(self, x):
    global CALLS
    CALLS += 1
    return self.down(x) * (CALLS > 14)


def new_buffer(self, x):
    self.mean = 0.9 * self.mean + x.mean((0, 1))
    return self.down(x - self.mean)


def same_buffer(self, x):
    self.mean.data.add_(x.mean((0, 1)))
    return self.down(x - self.mean)


def decaying(self, x):
    self.down.weight.data.mul_(0.9)
    return self.down(x)


def clipped(self, x):
    self.down.weight.data.clamp_(-0.1, 0.1)
    return self.down(x)


def fast_weights(self, x):
    weights = {name: 2 * weight for name, weight in self.down.named_parameters()}
    return torch.func.functional_call(self.down, weights, x)


def inner_gradient(self, x):
    with torch.enable_grad():
        loss = self.down(torch.ones(16)).square().sum()
        return F.linear(x, torch.autograd.grad(loss, self.down.weight)[0])


def tangent(self, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        return torch.autograd.forward_ad.unpack_dual(self.down(dual)).tangent


FAST = {each.__name__: each for each in (chunk, straight_through, cached)}
CHANGING = {
    each.__name__: each
    for each in (counter, counter_in_an_object, global_counter, new_buffer, same_buffer, decaying)
} | {
    "noise": lambda self, x: self.down(x) + torch.randn_like(x),
    "noise from Python": lambda self, x: self.down(x) * random.random(),
}
UNSTEPPABLE = {
    "mixes rows": lambda self, x: self.down(x - 0.5 * x.mean(0)),
    "looks back": lambda self, x: self.down(x.cumsum(1)),
    "place in the pass": lambda self, x: self.down(x) * torch.arange(x.shape[1])[:, None],
}
USING_A_MATRIX = {each.__name__: each for each in (clipped, fast_weights, inner_gradient)} | {
    "type": lambda self, x: self.down(x.to(next(self.down.parameters()).dtype).float()),
    "replaced": lambda self, x: torch.func.functional_call(self.down, {"weight": torch.eye(16)}, x),
    "parameters": lambda self, x: x @ next(self.down.parameters()),
}
CALLING = {
    "tangent": tangent,
    "vmap": lambda self, x: torch.vmap(self.down)(x),
    "jacobian": lambda self, x: torch.func.grad(lambda x: self.down(x).square().sum())(x),
    "keyword": lambda self, x: self.down(input=x),
}
FUNCTIONS = FAST | CHANGING | UNSTEPPABLE | USING_A_MATRIX | CALLING
FUNCTIONS["clipped in training"] = lambda self, x: clipped(self, x) if self.training else x


def built(name="chunk", **encoder):
    encoder = {"layers": 1, "feed_forward": Foreign(name), **encoder}
    model = scrambled(tiny(encoder=encoder, model={"context": 64}))
    model.head.bias.data[model.tokenizer.eos] = -30
    return model


def generated(model, prompts):
    """The log-probabilities before each of TOKENS, [tokens, prompts, vocabulary]."""
    frontier, found = lmloom.Frontier(model, [[*p.encode()] for p in prompts], 30, rows=9), []
    for token in TOKENS:
        found.append(frontier.log_probs().cpu())
        frontier.advance(frontier.extend(range(len(prompts)), [token] * len(prompts)))
    return torch.stack(found)


def assert_as_whole_passes(model, prompts=("the", "an owl"), oracle=None):
    starts = [[model.tokenizer.bos, *each.encode()] for each in prompts]
    wanted = [
        torch.stack([next_log_probs(oracle or model, start + TOKENS[:size]) for start in starts])
        for size in range(len(TOKENS))
    ]
    torch.testing.assert_close(generated(model, prompts), torch.stack(wanted), atol=2e-4, rtol=0)


def use(kernels, monkeypatch):
    for module in ("_inference.replay", "_model.kernels"):
        monkeypatch.setattr(f"lmloom.{module}.kernels_for", lambda device: kernels)


@native
@pytest.mark.parametrize("name", FAST)
def test_common_idioms_are_right_and_are_replayed(name, monkeypatch):
    assert_as_whole_passes(model := built(name))
    generated(model, ["a", "be"])
    passes = counted_passes(monkeypatch)
    generated(model, ["a", "be"])
    assert passes == [(1, 2 + 3), (2, 1), (2, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chunk", "straight_through"])
def test_they_keep_the_laws(name):
    lmloom.testing.check_laws(Foreign(name))


@pytest.mark.parametrize("name", CHANGING)
def test_a_part_that_changes_with_each_pass_gets_those_passes_and_no_others(name, monkeypatch):
    def stepped(model):
        ids, state, found = [model.tokenizer.bos, *b"the"], None, []
        for token in TOKENS:
            with torch.no_grad():
                hidden, state = model.advance(torch.tensor([ids]), state)
                found.append(model.log_probs(hidden[:, -1]))
            ids = [token]
        return torch.stack(found)

    def outcome(write):
        model = built(name)
        monkeypatch.setitem(globals(), "CALLS", 0)
        torch.manual_seed(0)
        random.seed(0)
        return write(model), model.state_dict(), torch.rand(1), random.random()

    found = outcome(lambda model: generated(model, ["the"]))
    torch.testing.assert_close(found, outcome(stepped), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("name", UNSTEPPABLE)
def test_a_part_whose_steps_differ_from_a_whole_pass_gets_whole_passes(name):
    assert_as_whole_passes(built(name), ("the", "owl", "an owl"))


@attrs.frozen
class FromTheEnd(AttentionMod):
    """It takes the last key for the query's own, as it is without spare capacity."""

    def score_bias(self, b, h, q_idx, kv_idx):
        return (q_idx.shape[2] == 1) * (kv_idx.amax() - q_idx) * (kv_idx == 0) * 1.0


def test_a_mod_that_breaks_only_the_promise_of_capacity_keeps_its_cache(monkeypatch):
    assert_as_whole_passes(model := built(attention={"mods": [FromTheEnd()]}))
    passes = counted_passes(monkeypatch)
    generated(model, ["the", "owl"])
    assert passes == [(2, 4), *[(2, 1)] * (len(TOKENS) - 1)]


def test_a_proof_lapses_when_the_weights_change():
    """With zeros, as in a new model, any part looks right."""
    model = built("looks back")
    down = model.encoder.layers[0].feed_forward.down
    down.weight.data.zero_()
    model.generate(["the", "an owl"], max_tokens=3)
    down.weight.data.copy_(torch.linspace(-1, 1, 256).view(16, 16))
    assert_as_whole_passes(model)


def raising_after(step):
    step()
    raise RuntimeError("out of memory")


CAPTURES = {
    "replays nothing": lambda step: step() or (lambda: None),
    "takes no step": lambda step: None,
    "replays twice": lambda step: step() or (lambda: step() or step()),
    "fails to record": raising_after,
    "fails to replay": lambda step: step() or (lambda: raising_after(step)),
}


@pytest.mark.parametrize("encoder", [{}, {"type": "gru", "width": 16}], ids=["transformer", "gru"])
@pytest.mark.parametrize("name", CAPTURES)
def test_kernels_whose_replay_is_wrong_are_done_without(name, encoder, monkeypatch):
    captures = []

    class Wrong(NoKernels):
        def capture(self, step):
            captures.append(step)
            return CAPTURES[name](step)

    use(Wrong(), monkeypatch)
    model = scrambled(tiny(encoder=encoder, model={"context": 64}))
    assert_as_whole_passes(model)
    assert_as_whole_passes(model)
    assert len(captures) == 1


def test_a_proven_recording_that_fails_later_leaves_the_state_of_a_plain_step(monkeypatch):
    captures = [raising_after, lambda step: step() or step]

    class Tiring(NoKernels):
        def capture(self, step):
            return captures.pop()(step)

    use(Tiring(), monkeypatch)
    assert_as_whole_passes(model := built())
    assert_as_whole_passes(model)
    assert not captures


@native
def test_a_replay_that_is_right_only_for_the_tokens_that_it_recorded_is_found_out(monkeypatch):
    class Stuck(LLVM):
        def capture(self, step):
            embedding = F.embedding
            with monkeypatch.context() as patch:
                patch.setattr(F, "embedding", lambda ids, *a: embedding(unseen_copy(ids), *a))
                return LLVM.capture(self, step)

    def unseen_copy(ids):
        with torch.utils._python_dispatch._disable_current_modes():
            return ids.clone()

    use(Stuck(), monkeypatch)
    monkeypatch.setitem(globals(), "TOKENS", [*b"aaaaaaaaaaaabcd"])
    assert_as_whole_passes(built())


@pytest.mark.parametrize("fault", ["forgets the scales", "raises"])
def test_kernels_whose_product_is_wrong_are_done_without(fault, monkeypatch):
    class Wrong(NoKernels):
        def linear(self, x, weight, bias, scales):
            return F.linear(x, weight if fault == "raises" else weight.float(), bias)

    model = built()
    model.encoder.layers[0].attention.query.weight.data.zero_()  # Its product comes first.
    model.save("run")
    model = lmloom.load("run", weights="int8", parts=[Foreign])
    model.save("rounded")
    use(Wrong(), monkeypatch)
    assert_as_whole_passes(model, oracle=lmloom.load("rounded", parts=[Foreign]))


@pytest.mark.parametrize("weights", [slow("bfloat16"), "int8"])
@pytest.mark.parametrize("name", USING_A_MATRIX | CALLING)
def test_a_matrix_stays_narrow_only_if_its_module_is_merely_called(name, weights):
    built(name).save("run")
    model = lmloom.load("run", weights=weights, parts=[Foreign])
    wide = {n for n, p in model.named_parameters() if p.ndim > 1 and p.dtype == torch.float32}
    assert wide == (set() if name in CALLING else {"encoder.layers.0.feed_forward.down.weight"})
    model.save("rounded")
    oracle = lmloom.load("rounded", parts=[Foreign])
    found, wanted = (next_log_probs(each, TOKENS) for each in (model, oracle))
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


@attrs.frozen
class Precise(FeedForward):
    def build(self, blueprint):
        return Block(lambda self, x: self.down(x.double()).float(), blueprint.width).double()


def test_a_matrix_that_a_part_keeps_in_float64_stays_so():
    built(feed_forward=Precise()).save("run")
    model = lmloom.load("run", weights="int8", parts=[Precise])
    assert model.encoder.layers[0].feed_forward.down.weight.dtype == torch.float64
    assert_as_whole_passes(model)


def test_loading_a_narrow_model_changes_no_weight():
    (model := built("decaying")).save("run")
    found = lmloom.load("run", weights="bfloat16", parts=[Foreign])
    name = "encoder.layers.0.feed_forward.down.weight"
    assert found.get_parameter(name).equal(model.get_parameter(name))


def test_a_frozen_matrix_that_a_part_uses_in_training_alone_stays_as_it_is():
    encoder, options = {"feed_forward": Foreign("clipped in training")}, {"weights": "bfloat16"}
    layer = train(tiny(encoder=encoder, model={"freeze": 1}, train=options)).encoder.layers[0]
    assert next(layer.attention.query.parameters()).dtype == torch.bfloat16
    assert layer.feed_forward.down.weight.abs().max() == pytest.approx(0.1)


@pytest.mark.parametrize("name", CALLING)
def test_a_large_linear_map_does_all_that_torchs_does(name):
    block = built(name, width=512).encoder.layers[0].feed_forward
    plain, x = Block(FUNCTIONS[name], 512), torch.randn(2, 5, 512)
    plain.load_state_dict(block.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(block(x, None), plain(x, None), atol=1e-3, rtol=1e-3)
