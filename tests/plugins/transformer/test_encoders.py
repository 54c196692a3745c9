"""Each encoder beside its equations, written out plainly."""

import itertools
import math

import pytest
import torch

import lmloom
from support import ENCODERS, MASKED, gradients, random_ids, scrambled, tiny, train


def normalised(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def rotated(x, base):
    """Feature i and feature i + half are one complex number, turned by t / base^(i / half)."""
    half = x.shape[1] // 2
    angles = torch.tensor([[t / base ** (i / half) for i in range(half)] for t in range(len(x))])
    turned = torch.complex(x[:, :half], x[:, half : 2 * half]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[:, 2 * half :]], dim=1)


def wave(t, i, width):
    return (math.cos if i % 2 else math.sin)(t / 10_000 ** ((i - i % 2) / width))


def plain_transformer(stack, x, options):
    positions = lmloom.as_table(options.positions)["type"]
    future = torch.ones(len(x), len(x)).triu(1).bool() & (options.direction == "causal")
    if positions == "learned":
        x = x + stack.positions.table.weight[: len(x)]
    if positions == "sinusoidal":
        x = x + torch.tensor(
            [[wave(t, i, options.width) for i in range(options.width)] for t in range(len(x))]
        )
    for layer in stack.layers:
        a, h = layer.attention, normalised(x) * layer.attention_norm.weight
        heads = []
        split = [(h @ m.weight.T).chunk(options.heads, dim=1) for m in (a.query, a.key, a.value)]
        for q, k, v in zip(*split, strict=True):
            q, k = normalised(q), normalised(k)
            if positions == "rotary":
                q, k = (rotated(each, options.positions.base or 10_000) for each in (q, k))
            scores = (q @ k.T / math.sqrt(q.shape[1])).masked_fill(future, -math.inf)
            heads.append(scores.softmax(-1) @ v)
        x = x + torch.cat(heads, dim=1) @ a.output.weight.T
        inner = normalised(x) * layer.feed_forward_norm.weight @ layer.feed_forward.up.weight.T
        x = x + inner.clamp(min=0) ** 2 @ layer.feed_forward.down.weight.T
    return normalised(x) * stack.norm.weight


def plain_recurrent(stack, x, options):
    for layer in stack.layers:
        h, c, outputs = torch.zeros(options.width), torch.zeros(options.width), []
        for vector in x:
            new = layer.weight_ih_l0 @ vector + layer.bias_ih_l0
            old = layer.weight_hh_l0 @ h + layer.bias_hh_l0
            match type(options).__name__:
                case "RNN":
                    h = getattr(torch, options.activation)(new + old)
                case "GRU":
                    r, z, _ = (new + old).sigmoid().chunk(3)
                    h = z * h + (1 - z) * (new.chunk(3)[2] + r * old.chunk(3)[2]).tanh()
                case "LSTM":
                    i, f, u, o = (new + old).chunk(4)
                    c = f.sigmoid() * c + i.sigmoid() * u.tanh()
                    h = o.sigmoid() * c.tanh()
            outputs.append(h)
        x = torch.stack(outputs)
    return x


TWINS = {
    "rotary": {},
    "odd-heads": {"encoder": {"width": 14}},
    "learned": {"encoder": {"positions": "learned"}},
    "sinusoidal": {"encoder": {"positions": "sinusoidal"}, "model": {"init": "xavier"}},
    "bidirectional": MASKED,
    "tanh": {"encoder": {"type": "rnn", "width": 16, "layers": 2}},
    "relu": {"encoder": {"type": "rnn", "width": 16, "activation": "relu"}},
    "gru": {"encoder": ENCODERS["gru"]},
    "lstm": {"encoder": ENCODERS["lstm"]},
}


@pytest.mark.parametrize("tables", TWINS.values(), ids=TWINS)
def test_an_encoder_and_its_gradients_follow_the_equations(tables):
    model, ids = scrambled(tiny(**tables)), random_ids(11)
    twin = plain_recurrent if model.spec.encoder.recurrent else plain_transformer
    results = []
    for encode in (
        lambda: model.advance(ids[None])[0][0],
        lambda: twin(model.encoder, model.embedding(ids), model.spec.encoder),
    ):
        model.zero_grad()
        model.loss(hidden := encode(), ids).mean.backward()
        used = {name: value for name, value in gradients(model).items() if "mask" not in name}
        results.append({"hidden": hidden, **used})
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert all(value.any() for value in results[0].values())


def test_truncated_bptt_passes_the_state_on_without_its_gradient():
    calls = []

    class Watch(lmloom.Callback):
        def on_start(self, progress):
            progress.model.encoder.register_forward_hook(
                lambda _, inputs, outputs: calls.append((inputs[2], outputs[1]))
            )

    train(tiny(encoder=ENCODERS["lstm"], data={"validation": 0}, callback=[Watch()]))
    assert (len(calls), calls[0][0]) == (6, None)
    for (_, left), (taken, _) in itertools.pairwise(calls):
        torch.testing.assert_close(taken, left, rtol=0, atol=0)
        assert left[0][0].requires_grad
        assert not taken[0][0].requires_grad


def test_heads_must_divide_the_width():
    with pytest.raises(lmloom.SpecError, match="width of 16 cannot be shared by 3 heads"):
        lmloom.build(tiny(encoder={"heads": 3}))


def test_an_outside_feed_forward_goes_into_the_transformer():
    class Gain(lmloom.Part):
        kind = "feed_forward"

        def build(self, blueprint):
            module = torch.nn.PReLU()
            module.register_forward_pre_hook(lambda _, inputs: inputs[:1])
            return module

    model = train(tiny(encoder={"feed_forward": Gain()}))
    assert model.encoder.layers[0].feed_forward.weight.item() != 0.25


@torch.no_grad()
def test_a_state_may_be_continued_twice_and_past_its_spare_room():
    model, ids = scrambled(tiny(model={"context": 80})), random_ids(2, 80)
    whole, state = model.advance(ids)[0], model.advance(ids[:, :2])[1]
    for t in range(2, 80):
        hidden, following = model.advance(ids[:, t, None], state)
        model.advance(ids[:, :1], state)  # another branch, which must not overwrite the first
        state = following
        torch.testing.assert_close(hidden[:, 0], whole[:, t], atol=1e-4, rtol=0)
