"""The count of FLOPs, against values worked by hand and against other spellings of a function."""

import ctypes
import math

import hypothesis
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import lmloom
from lmloom_flops.counter import counting
from lmloom_flops.formulas import Call, formula_for

B, H, T, D = 2, 4, 48, 32


def leaf(*shape, **options):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, **options).requires_grad_()


def counted(function, *inputs, backward=True):
    with counting() as counter:
        result = function(*inputs)
        if backward:
            result.backward(torch.ones_like(result))
    for tensor in inputs:
        tensor.grad = None
    return counter


def flops(function, *inputs, backward=True):
    counter = counted(function, *inputs, backward=backward)
    assert counter.unknown is None
    return counter.total


# By hand


def test_a_weight_costs_two_forward_and_four_backward():
    assert flops(F.linear, leaf(5, 7), leaf(3, 7)) == 6 * 5 * 7 * 3
    assert flops(F.linear, leaf(5, 7), leaf(3, 7).detach()) == 4 * 5 * 7 * 3


def test_elementwise_work_goes_by_its_elements_and_moving_data_is_free():
    x = leaf(5, 7)
    assert flops(lambda x: (x * x).exp().sum(0), x, backward=False) == 3 * 35
    assert flops(lambda x: torch.cat([x, x.flip(0)]).T.contiguous(), x, backward=False) == 0


@pytest.mark.parametrize("own_padding", [True, False])
def test_a_depthwise_convolution_costs_its_groups(own_padding):
    conv = nn.Conv1d(256, 256, 4, groups=256, padding=3 * own_padding)
    function = conv if own_padding else lambda x: conv(F.pad(x, (3, 0)))
    assert flops(function, leaf(2, 256, 20)) == 6144 * 40


@hypothesis.given(*[st.integers(1, 3)] * 4, st.integers(0, 4), st.booleans())
def test_a_convolution_costs_the_products_that_it_has(
    size, stride, dilation, groups, padding, transposed
):
    """With ones everywhere, the sum of the outputs is the number of products."""
    function = F.conv_transpose2d if transposed else F.conv2d
    x, weight = torch.ones(2, 2 * groups, 9, 11), torch.ones(2 * groups, 2, size, 2)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    products = function(x, weight, **options).sum().item()
    assert flops(lambda: function(x, weight, **options), backward=False) == 2 * products


BAND = torch.ones(T, T).tril().triu(-7).bool()
CAUSAL = torch.ones(T, T).tril().bool()


@pytest.mark.parametrize(
    ("options", "pairs"),
    [({}, T * T), ({"is_causal": True}, T * (T + 1) // 2), ({"attn_mask": BAND}, 8 * T - 28)],
)
@pytest.mark.parametrize("kv_heads", [H, 1])
def test_attention_costs_the_pairs_that_its_mask_allows(options, pairs, kv_heads):
    inputs = leaf(B, H, T, D), leaf(B, kv_heads, T, D), leaf(B, kv_heads, T, D)
    found = flops(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True, **options), *inputs
    )
    making_the_mask = T * T * ("attn_mask" in options)
    assert found == pytest.approx(3 * B * H * pairs * (4 * D + 6) + making_the_mask)


SPARSE = torch.eye(16).to_sparse()
OFFSETS = torch.tensor([8, 32], dtype=torch.int32)
BY_HAND = {
    "fft": (lambda: torch.fft.fft(leaf(3, 64, dtype=torch.cfloat)), 3 * 5 * 64 * 6),
    "rfft": (lambda: torch.fft.rfft(leaf(3, 64)), 3 * 2.5 * 64 * 6),
    "grouped": (lambda: torch._grouped_mm(leaf(32, 16), leaf(2, 16, 8), OFFSETS), 2 * 32 * 16 * 8),
    "sparse": (lambda: torch.sparse.mm(SPARSE, leaf(16, 5)), 2 * 16 * 5),
    "bilinear": (lambda: F.bilinear(leaf(6, 3), leaf(6, 4), leaf(5, 3, 4)), 2 * 6 * 5 * 3 * 4),
    "svd": (lambda: torch.linalg.svd(leaf(2, 9, 4)), 2 * (14 * 9 * 16 + 8 * 64)),
    "eigh": (lambda: torch.linalg.eigh(leaf(5, 5)), 9 * 125),
    "solve": (lambda: torch.linalg.solve(leaf(6, 6), leaf(6, 2)), 2 * 216 / 3 + 2 * 36 * 2),
    "sort": (lambda: leaf(3, 16).sort(), 3 * 16 * 4),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_other_operators_have_their_formulas(name, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda shape, dtype=None, **_: _fixed(shape, dtype))
    function, expected = BY_HAND[name]
    assert flops(function, backward=False) == pytest.approx(expected)


def _fixed(shape, dtype):
    """Unlike a draw, it costs nothing."""
    return torch.tensor(np.random.default_rng(0).normal(size=shape), dtype=dtype or torch.float32)


def test_the_operators_of_other_devices_cost_what_those_of_a_cpu_do():
    """No CPU runs these, so their formulas are asked directly."""
    aten, x, weight, gradient = torch.ops.aten, leaf(2, 5, 7), leaf(3, 7), leaf(2, 5, 3)

    def cost(operator, *args):
        return formula_for(operator.default)(Call(operator.default, args, {}, None))

    on_mps = cost(aten.linear, x, weight)
    on_mps += cost(aten.linear_backward, x, gradient, weight, [True, True, False])
    assert on_mps == flops(F.linear, x, weight)
    qkv = leaf(B, H, T, D), leaf(B, 2, T, D), leaf(B, 2, T, D)
    expected = B * H * T * (T + 1) / 2 * (4 * D + 6)
    for operator, rest in (
        (aten._scaled_dot_product_flash_attention, (0.0, True)),
        (aten._scaled_dot_product_efficient_attention, (None, True, 0.0, True)),
        (aten._scaled_dot_product_cudnn_attention, (None, True, 0.0, True)),
        (aten._scaled_dot_product_attention_math_for_mps, (None, 0.0, True)),
    ):
        assert cost(operator, *qkv, *rest) == pytest.approx(expected)


# One function in several spellings


def _explicit(hide):
    return lambda q, k, v: hide(q @ k.mT / math.sqrt(D)).softmax(-1) @ v


def _own_softmax(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q / math.sqrt(D), k).masked_fill(~CAUSAL, -math.inf)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return torch.einsum("bhqk,bhkd->bhqd", weights / weights.sum(-1, keepdim=True), v)


def _assigned(scores):
    scores[:, :, ~CAUSAL] = -1e9
    return scores


def _with_baddbmm(q, k, v):
    scores = torch.baddbmm(ADDITIVE, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=D**-0.5)
    return (scores.softmax(-1) @ v.flatten(0, 1)).view(q.shape)


def _offloaded(*qkv):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        return F.scaled_dot_product_attention(*qkv, is_causal=True)


def _shifted_sums(x, weight):
    padded = F.pad(x, (3, 0))
    first, *others = (padded[..., i : i + x.shape[-1]] * weight[:, :, i] for i in range(4))
    return sum(others, first)


def _lstm_by_hand(x, first, second):
    h = c = x.new_zeros(len(x), 64)
    outputs = []
    for given in F.linear(x, first).unbind(1):
        i, f, u, o = (given + F.linear(h, second)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * u.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs, 1)


def _lstm(x, first, second):
    weights = {"weight_ih_l0": first, "weight_hh_l0": second}
    return torch.func.functional_call(LSTM, weights, x)[0]


def _scan(steps):
    def scan(decays, inputs):
        states = [torch.zeros(2, 8)]
        for decay, given in zip(steps(decays), steps(inputs), strict=True):
            states.append(decay * states[-1] + given)
        return torch.stack(states)

    return scan


def _gelu(x):
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


def _mlp(product, activation=F.gelu):
    return lambda x, up, down: product(activation(product(x, up)), down)


LSTM = nn.LSTM(64, 64, bias=False, batch_first=True)
ADDITIVE = torch.zeros(T, T).masked_fill(~CAUSAL, -math.inf)
QKV = (B, H, T, D), (B, H, T, D), (B, H, T, D)
SPELLINGS = {
    "mlp": (
        [(2, 9, 64), (256, 64), (64, 256)],
        _mlp(F.linear),
        _mlp(F.linear, _gelu),
        _mlp(lambda x, w: (x[..., None, :] * w).sum(-1)),
        _mlp(lambda x, w: torch.einsum("bti,oi->bto", x, w)),
        _mlp(lambda x, w: F.conv1d(x.mT, w[..., None]).mT),
        _mlp(lambda x, w: torch.linalg.vecdot(x[..., None, :], w)),
        _mlp(lambda x, w: torch.func.vmap(torch.mv, (None, 0))(w, x.flatten(0, 1)).view(2, 9, -1)),
        lambda *inputs: checkpoint(_mlp(F.linear), *inputs, use_reentrant=False),
        lambda *inputs: checkpoint(_mlp(F.linear), *inputs, use_reentrant=True),
    ),
    "causal attention": (
        QKV,
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, ADDITIVE),
        _offloaded,
        lambda *qkv: torch._scaled_dot_product_attention_math(*qkv, is_causal=True)[0],
        _explicit(lambda scores: scores.masked_fill(~CAUSAL, -math.inf)),
        _explicit(lambda scores: scores.masked_fill_(~CAUSAL, torch.finfo().min)),
        _explicit(lambda scores: scores + ADDITIVE),
        _explicit(lambda scores: scores - 1e9 * ~CAUSAL),
        _explicit(lambda scores: torch.where(CAUSAL, scores, -1e4)),
        _explicit(lambda scores: scores - 1e4 * ~CAUSAL),
        _explicit(_assigned),
        _own_softmax,
        _with_baddbmm,
    ),
    "linear attention": (
        QKV,
        lambda q, k, v: (q @ k.mT).tril() @ v,
        lambda q, k, v: ((q @ k.mT) * CAUSAL) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(~CAUSAL, 0) @ v,
    ),
    "decayed attention": (
        (*QKV, (T, T)),
        lambda q, k, v, decay: (q @ k.mT * decay).tril() @ v,
        lambda q, k, v, decay: (q @ k.mT * decay.tril()) @ v,
    ),
    "scan": (
        [(2, 40, 8), (2, 40, 8)],
        _scan(lambda x: x.unbind(1)),
        _scan(lambda x: [x[:, t] for t in range(40)]),
        _scan(lambda x: [x.transpose(0, 1)[t : t + 1, :, :][0] for t in range(40)]),
    ),
    "experts": (
        [(32, 2, 16), (32, 16, 16)],
        torch.bmm,
        lambda x, w: torch.stack([x[i] @ w[i] for i in range(32)]),
        lambda x, w: torch.cat([x[[i]] @ w[i] for i in range(32)]),
    ),
    "bilinear": (
        [(20, 32), (20, 32), (16, 32, 32)],
        F.bilinear,
        lambda a, b, w: (torch.einsum("ni,oij->noj", a, w) * b[:, None]).sum(-1),
    ),
    "lstm": ([(3, 40, 64), (256, 64), (256, 64)], _lstm, _lstm_by_hand),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_function_costs_about_the_same_however_it_is_spelled(name):
    shapes, plain, *others = SPELLINGS[name]
    inputs = [(0.1 * leaf(*shape).detach()).requires_grad_() for shape in shapes]
    for spelled in others:
        torch.testing.assert_close(spelled(*inputs), plain(*inputs), atol=1e-5, rtol=1e-4)
    ratios = [flops(spelled, *inputs) / flops(plain, *inputs) for spelled in others]
    assert ratios == pytest.approx([1] * len(others), rel=0.04)


def test_shifted_sums_cost_about_what_their_convolution_does():
    """Autograd adds up a whole padded gradient for each shift."""
    inputs = leaf(2, 32, 256), leaf(32, 1, 4)
    conv = flops(lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, groups=32), *inputs)
    assert flops(_shifted_sums, *inputs) == pytest.approx(conv, rel=0.1)


def _top_k(scores):
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(4).indices, True)
    return scores.masked_fill(~kept, -math.inf)


@pytest.mark.parametrize(
    "function",
    [
        _explicit(_top_k),
        lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
        lambda q, k, v: (q @ k.mT).relu() @ v,
        lambda q, k, v: (1e3 * q @ k.mT).softmax(-1) @ v,
        lambda q, k, v: ((scores := q @ k.mT).tril() + scores.triu(1)) @ v,
        lambda q, k, v: (scores := q @ k.mT).tril() @ v + scores.sum(-1, keepdim=True),
    ],
)
def test_zeros_that_no_mask_made_spare_no_scores(function):
    scores = 2 * B * H * T * T * D
    half_of_the_rest = scores / 2
    found = flops(function, *(leaf(*shape) for shape in QKV))
    assert found >= 3 * (scores + half_of_the_rest)


# Work that has no formula


@torch.library.custom_op("flops_test::double", mutates_args=())
def _double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


_double.register_autograd(lambda _, gradient: _double(gradient))


def _by_pointer(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def _by_unseen_pointer(x):
    """As an extension in C++ does it."""
    out = torch.empty_like(x)
    with torch._C.DisableTorchFunction():
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def _kernel(function):
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda _, x: function(x))
        backward = staticmethod(lambda _, gradient: function(gradient.contiguous()))

    return Kernel.apply


UNSEEN = {
    "flops_test.double": _double,
    "`numpy`": _kernel(lambda x: torch.from_numpy(x.detach().numpy() * 2)),
    "`data_ptr`": _kernel(_by_pointer),
    "a kernel outside torch": _kernel(_by_unseen_pointer),
    "the operator cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("cond" in name)) for name in UNSEEN]
)
def test_it_is_never_free_and_can_be_declared(name):
    def declared(x, **options):
        with lmloom.declared_flops(1000, **options):
            y = UNSEEN[name](x)
        return y.neg()

    x = leaf(4, 5)
    unknown = counted(lambda x: UNSEEN[name](x).neg(), x).unknown
    assert name in unknown
    assert "test_counter.py:" in unknown
    assert flops(declared, x) == 3000 + 2 * 20
    assert flops(lambda x: declared(x, backward=500), x) == 1500 + 2 * 20
    assert flops(declared, x.detach(), backward=False) == 1000 + 20
    if "cond" not in name:
        assert flops(lambda x: checkpoint(declared, x, use_reentrant=False), x) == 3000 + 2 * 20


@pytest.mark.parametrize("amount", [-1, math.nan, math.inf])
def test_a_declaration_is_a_number_of_flops(amount):
    with pytest.raises(lmloom.LmloomError, match="0 or more"), counting():  # noqa: SIM117
        with lmloom.declared_flops(amount):
            pass


COMMON = [
    *(getattr(F, name) for name in "elu selu celu mish hardswish hardsigmoid hardtanh".split()),  # noqa: SIM905
    *(F.leaky_relu, F.softplus, F.logsigmoid, F.glu, F.softsign, F.normalize, F.gumbel_softmax),
    *(F.dropout, F.instance_norm, F.hardshrink, torch.linalg.matrix_exp),
    *(torch.linalg.inv, torch.linalg.det, torch.linalg.pinv, torch.linalg.svdvals, torch.median),
    *(nn.BatchNorm1d(8), nn.GroupNorm(2, 8), nn.RMSNorm(8), nn.PReLU(), nn.MaxPool1d(2)),
    *(nn.AvgPool1d(3), nn.AdaptiveAvgPool1d(3), nn.ConvTranspose1d(8, 8, 2)),
    *(nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "linear")),
    nn.TransformerEncoderLayer(8, 2, 16),
    nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    nn.utils.parametrizations.orthogonal(nn.Linear(8, 4)),
    lambda x: nn.GRU(8, 8)(x)[0] + nn.RNN(8, 8)(x)[0],
    lambda x: x.cumsum(1) + x.cumprod(1) + x.logcumsumexp(1) + x.cummax(1).values,
    lambda x: x.std(1) + x.logsumexp(1) + x.prod(1) + x.amax(1) + x.quantile(0.3, 1),
    lambda x: x.gather(1, x.argsort(1)).index_add(0, torch.tensor([1, 0]), x)[x > 0],
    lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.flip(1))),
    lambda x: torch.cdist(x, x.flip(0)) + torch.linalg.cholesky(x @ x.mT + torch.eye(8)),
    lambda x: torch.linalg.solve_triangular(x, torch.linalg.qr(x).Q, upper=False),
    lambda x: F.mse_loss(x, x.flip(0)) + F.kl_div(x, x.sigmoid(), reduction="sum"),
    lambda x: F.smooth_l1_loss(x, x.flip(0)) + F.binary_cross_entropy_with_logits(x, x.sigmoid()),
    lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1) + F.one_hot(x.argmax()).sum(),
    lambda x: F.pad(x, (2, 2), "reflect").unfold(2, 3, 1).repeat_interleave(2, 1),
    lambda x: F.embedding(x.argmax(1), x[0].clone(), max_norm=1.0),
    lambda x: torch.view_as_real(torch.polar(x.abs(), x)),
    lambda x: torch.func.grad(lambda y: (y @ y).tanh().sum())(x),
    lambda x: torch.func.jvp(F.silu, (x,), (x,))[1],
    lambda x: torch.autograd.grad(F.gelu(x @ x).sum(), x, create_graph=True)[0],
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_people_commonly_write_is_counted():
    counters = [counted(function, leaf(2, 8, 8)) for function in COMMON]
    assert [counter.unknown for counter in counters if counter.unknown] == []
    assert [f for f, counter in zip(COMMON, counters, strict=True) if not counter.total] == []
