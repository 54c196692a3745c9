import itertools
import math

import numpy as np
import pytest
import torch
from lmloom_transformer import Heads, Transformer
from torch import nn
from torch.testing import assert_close

import lmloom
from lmloom_ideas.curriculum import Curriculum
from lmloom_ideas.diffusion import Diffusion, noised
from lmloom_ideas.dynamic_tanh import DynamicTanh
from lmloom_ideas.gated_conv import GatedConv
from lmloom_ideas.hash_layers import HashLayers
from lmloom_ideas.mixture import Mixer
from lmloom_ideas.multi_token import Heads as HeadsDrafter
from lmloom_ideas.multi_token import MultiToken
from lmloom_ideas.mup import MuP
from lmloom_ideas.output_gate import Gate
from lmloom_ideas.regression import Regression
from lmloom_ideas.schedule_free import ScheduleFree
from lmloom_ideas.t5_buckets import Buckets, T5Buckets
from lmloom_ideas.u_net import Skips
from lmloom_ideas.z_loss import ZLoss

test_laws = lmloom.testing.law_tests("ideas")

BLUEPRINT = lmloom.Blueprint(width=4, context=8, vocab_size=5)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_gated_conv_equals_a_sum_over_each_window():
    stack = GatedConv(width=4, layers=1, kernel=3).build(BLUEPRINT)
    (layer,), x = stack.layers, torch.randn(5, 4)
    outputs, _ = stack(x[None], lmloom.Layout(), None)
    for t in range(5):
        taps = (layer.conv.weight[..., 2 - k] @ layer.norm(x[t - k]) for k in range(min(t + 1, 3)))
        value, gate = (layer.conv.bias + sum(taps)).chunk(2)
        assert_close(outputs[0, t], stack.norm(x[t] + value * gate.sigmoid()))


def test_hash_layers_give_each_token_its_own_expert_and_share_the_vocabulary_evenly():
    module, x = HashLayers(experts=2).build(BLUEPRINT), torch.randn(2, 3, 4)
    ids = torch.tensor([[0, 1, 2], [3, 4, 0]])
    outputs = module(x, lmloom.Layout(ids=ids)).flatten(0, 1)
    for symbol, vector, output in zip(ids.flatten(), x.flatten(0, 1), outputs, strict=True):
        assert_close(output, module.experts[module.table[symbol]](vector))
    assert module.table.bincount().tolist() == [3, 2]


def test_mixture_equals_a_weighted_sum_of_probabilities():
    mixer, head, hidden = Mixer(width=4, components=3), nn.Linear(4, 5), torch.randn(4)
    pairs = zip(mixer.prior(hidden).softmax(0), mixer.views(hidden).chunk(3), strict=True)
    plain = sum(share * head(view.tanh()).softmax(0) for share, view in pairs)
    assert_close(mixer(hidden[None], head)[0].exp(), plain)


def test_multi_token_pairs_each_position_with_later_scored_targets():
    objective = MultiToken(tokens=3, weight=0.5)
    model = lmloom.build(
        {"data": {"train": {"text": "abc" * 99}}, "tokenizer": "byte", "objective": objective}
    ).eval()
    for weight in model.weights():
        nn.init.normal_(weight.parameter, std=0.2)
    ids, targets = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[2, 3, 4, 5]])
    batch = lmloom.Batch(ids=ids, targets=targets, scored=targets < 5)
    h = model.encode(batch)[0]
    second, third = (h + head(h) for head in model.objective)
    near = model.token_log_probs(h[:3], torch.tensor([2, 3, 4]))
    far = model.token_log_probs(torch.cat([second[:2], third[:1]]), torch.tensor([3, 4, 4]))
    loss = objective.loss(model, batch)
    assert loss.terms == 3
    assert_close(loss.total, -near.sum() - 0.5 * far.sum())


def test_z_loss_by_hand():
    logits = torch.tensor([[1.0, 3.0], [0.25, 0.75]]).log()
    assert_close(ZLoss(strength=2).logit_penalty(logits), torch.tensor([2 * math.log(4) ** 2, 0]))


def test_schedule_free_by_hand():
    """Under a constant gradient z goes -1, -2, -3. So x is -2, and y is 0.9 x + 0.1 z."""
    part, y = ScheduleFree(lr=1, warmup=1), nn.Parameter(torch.zeros(()))
    optimizer = part.build([lmloom.Weight("y", y, "vector")])
    for _ in range(3):
        y.grad = torch.tensor(5.0)
        optimizer.step()
    assert part.kept_weights([optimizer])[y].item() == pytest.approx(-2)
    assert y.item() == pytest.approx(-2.1)


def test_regression_has_the_squared_error_and_pearsons_r():
    outputs, targets = torch.tensor([[1.0], [2], [3]]), torch.tensor([1.0, 3, 2])
    assert Regression().loss(outputs, targets).tolist() == [0, 1, 1]
    assert Regression().figures(outputs, targets) == {"pearson": pytest.approx(0.5)}


def test_the_curriculum_admits_longer_texts_in_a_straight_line():
    class Lengths(lmloom.Dataset):
        lengths = np.random.default_rng(0).permutation(100) + 1

        def batch(self, items):
            return self.lengths[items]

    batch_of = Curriculum(start=0.25, ramp=0.5).build(Lengths(), rows=2000, steps=8, seed=0)
    assert [batch_of(step).max() for step in (0, 2, 4, 7)] == [25, 63, 100, 100]


def test_dynamic_tanh_by_hand():
    norm = DynamicTanh().build(BLUEPRINT, Transformer())
    assert norm(torch.full((4,), math.log(3))).tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_the_buckets_are_those_of_t5(direction):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    config = t5.T5Config(num_heads=2, is_decoder=direction == "causal")
    theirs = t5.T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    ours = Buckets(Heads(count=2, kv_count=2, width=4, direction=direction))
    ours.table, places = theirs.relative_attention_bias, torch.arange(200)
    found = ours.score_bias(None, None, places.view(1, 1, -1, 1), places.view(1, 1, 1, -1))
    seen = torch.tril if direction == "causal" else torch.clone
    assert_close(seen(found), seen(theirs.compute_bias(200, 200)))


def test_all_layers_share_the_buckets():
    stack = Transformer(width=4, layers=3, positions=T5Buckets()).build(BLUEPRINT)
    assert sum(isinstance(each, Buckets) for each in stack.modules()) == 1


@pytest.mark.parametrize(("layers", "expected"), [(1, 2), (2, 8), (3, 12), (4, 52)])
def test_u_net_by_hand(layers, expected):
    """Each layer doubles. With shares of 5 and 1, four give 2, 4, 2 (4 + 4) and 2 (16 + 5 * 2)."""
    skips = Skips(layers // 2)
    skips.shares.data[0 : layers // 4] = 5
    assert skips(torch.tensor(1.0), [lambda x: 2 * x] * layers, lmloom.Layout()) == expected


def test_the_gate_scales_each_head():
    gate = Gate(width=1, heads=2)
    gate.linear.weight.data = torch.tensor([[0.0], [math.log(3)]])
    gated = gate.output_mod(torch.ones(1, 1, 2, 3), torch.ones(1, 1, 1), lmloom.Layout())
    assert_close(gated[0, 0], torch.tensor([[0.5] * 3, [0.75] * 3]))


def test_under_mup_the_first_updates_move_the_logits_alike_at_any_width():
    def spread(width, adapters):
        spec = {
            "data": {"train": {"text": " ".join(map(str, range(300)))}},
            "tokenizer": "byte",
            "model": {"context": 16, "tie": False, "bias": False},
            "encoder": {"type": "transformer", "width": width, "layers": 1},
            "optimizer": {"type": "adamw", "lr": 0.001},
            "adapter": adapters,
            "train": {"steps": 3, "batch_size": 4},
        }
        model = lmloom.train(spec, progress=False)
        log_probs = model.log_probs(model.advance(torch.tensor([[*b"12 13 1"]]))[0][0])
        return (log_probs.amax(-1) - log_probs.median(-1).values).mean().item()

    assert spread(512, [MuP()]) == pytest.approx(spread(64, [MuP()]), rel=0.25)
    assert spread(512, []) > 2 * spread(64, [])


def test_the_heads_of_multi_token_draft_the_tokens_after_the_next():
    spec = {
        "data": {"train": {"text": "abcde" * 400}, "validation": 0},
        "tokenizer": "byte",
        "objective": MultiToken(tokens=4),
        "train": {"steps": 40, "batch_size": 4},
    }
    model = lmloom.train(spec, progress=False)
    engine = lmloom.Engine(model, draft=HeadsDrafter())
    request = engine.submit("abcdea", max_tokens=80, temperature=0)
    while engine.step():
        pass
    assert request.result().text == "bcdea" * 16
    assert request.drafted_tokens >= 48


def test_the_diffusion_loss_is_on_average_that_of_writing_in_a_random_order():
    model = lmloom.build({"tokenizer": "byte", "objective": Diffusion()}).eval()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    text, mask = torch.tensor([[256, 5, 6, 7]]), model.tokenizer.mask
    batch, losses, in_order = lmloom.Batch.from_ids(text), [], []
    for order in itertools.permutations((1, 2, 3)):
        for share in (0.1, 0.5, 0.9):
            noise = torch.tensor([[share, *(place / 4 for place in order)]])
            losses.append(Diffusion().loss(model, noised(model, batch, noise)).total)
        nats = 0
        for known, place in enumerate(order):
            ids = text.index_fill(1, torch.tensor(order[known:]), mask)
            nats -= model.log_probs(model.advance(ids)[0])[0, place, text[0, place]]
        in_order.append(nats)
    assert_close(torch.stack(losses).mean(), torch.stack(in_order).mean())
