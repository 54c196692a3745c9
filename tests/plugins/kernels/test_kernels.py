"""Each kernel against the torch function that it stands in for, and replays against plain steps."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from lmloom_kernels import routines
from lmloom_kernels.backends import LLVM
from lmloom_kernels.graph import STAND_INS, Graph
from support import python

pytestmark = pytest.mark.skipif(not LLVM().suits(torch.device("cpu")), reason="has no kernels here")

sizes, seeds = st.integers(1, 70), st.integers(0, 99)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_stands_in(function, *arguments, **options):
    found = STAND_INS[function](*arguments, **options)
    wanted = function(*arguments, **options)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@given(rows=st.sampled_from([1, 2, 15, 64]), outputs=sizes, width=sizes, seed=seeds)
def test_products_are_those_of_float64(dtype, rows, outputs, width, seed):
    torch.manual_seed(seed)
    rows *= 1 if dtype == torch.float32 else 2
    x, bias, scales = torch.randn(rows, width), torch.randn(outputs), torch.rand(outputs)
    weight = (20 * torch.randn(outputs, width + 3)).to(dtype)[:, 1 : width + 1]
    wanted = x.double() @ weight.double().T * scales + bias
    found = LLVM().linear(x, weight, bias, scales)
    torch.testing.assert_close(found.double(), wanted, atol=2e-4, rtol=1e-5)
    assert LLVM().linear(x[-1], weight, bias, scales).equal(found[-1])
    if dtype != torch.float32:
        assert_stands_in(Tensor.float, weight)


def test_a_product_that_does_not_fit_is_left_to_torch():
    x, weight = torch.ones(2, 8), torch.ones(3, 8)
    for arguments in (
        (x[:, :7], weight, None),
        (x, weight, torch.ones(2)),
        (x.double(), weight, None),
        (x[:0], weight, None),
        (x.to("meta"), weight, None),
    ):
        assert LLVM().linear(*arguments, None) is None
    assert routines.linear(x, torch.ones(8, 3).T, None, None) is None


@given(width=sizes, seed=seeds)
def test_arithmetic_broadcasts_as_in_torch(width, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 4, 3, width).transpose(1, 2)
    y, z = torch.randn(2, 1, 4, width), torch.randn(width)
    for function in (torch.add, Tensor.sub, Tensor.mul, Tensor.div):
        assert_stands_in(function, x, y)
        assert_stands_in(function, x[..., :1], y)
        assert_stands_in(function, x, 0.5)
    assert_stands_in(torch.addcmul, x, y, z)
    assert_stands_in(torch.addcmul, x, torch.randn(2, 3, 1, 4).mT, y[:, :, :1])
    assert_stands_in(Tensor.clone, x)
    assert_stands_in(torch.cat, [x, x[..., :1]], -1)
    assert_stands_in(torch.cat, [y, x], 1)
    if width > 1:
        assert_stands_in(Tensor.roll, x, seed % (width - 1) + 1, -1)


@given(size=sizes, width=sizes, seed=seeds)
def test_a_row_times_its_own_matrix_and_sums(size, width, seed):
    torch.manual_seed(seed)
    x, matrices = torch.randn(2, 1, 3, size).transpose(1, 2), torch.randn(2, 3, size, width) / 4
    assert_stands_in(Tensor.matmul, x, matrices)
    assert_stands_in(Tensor.matmul, x[0, 0], matrices[0, 0])
    for dim in (-2, -1, 2, 3):
        assert_stands_in(Tensor.sum, matrices, dim, keepdim=seed % 2 == 0)
    assert_stands_in(Tensor.sum, x[0, 0, 0], 0)


@pytest.mark.parametrize(
    "function",
    [F.relu, F.silu, torch.sigmoid, torch.tanh, F.gelu, torch.exp, torch.rsqrt, torch.neg],
)
def test_activations_hold_at_the_extremes(function):
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e9, 1e9, 0, math.nan])])
    assert_stands_in(function, x, **{"approximate": "tanh"} if function is F.gelu else {})


@given(width=st.integers(8, 70), seed=seeds)
def test_norms(width, seed):
    torch.manual_seed(seed)
    x, weight, bias = torch.randn(3, 2, width) + 2, torch.randn(width), torch.randn(width)
    assert_stands_in(F.layer_norm, x, [width], weight, bias, 1e-3)
    assert_stands_in(F.layer_norm, x, [width])
    assert_stands_in(F.rms_norm, x, [width], weight, 1e-3)


@pytest.mark.parametrize("width", [6, 40, 136])
@given(keys=sizes, group=st.integers(1, 3), time=st.integers(1, 7), seed=seeds)
def test_attention_under_either_kind_of_mask(width, keys, group, time, seed):
    torch.manual_seed(seed)
    q, (k, v) = torch.randn(3, 2 * group, time, width), torch.randn(2, 3, 2, keys, width)
    visible = torch.rand(3, 1, time, keys) < torch.tensor([0, 0.5, 1])[:, None, None, None]
    bias = torch.randn(2 * group, 1, keys).where(visible, -math.inf)
    for mask in (visible, bias):
        assert_stands_in(F.scaled_dot_product_attention, q, k, v, mask, enable_gqa=True)
    assert_stands_in(F.scaled_dot_product_attention, q, k, v[..., :5], visible, enable_gqa=True)


@pytest.mark.parametrize("bias", [torch.finfo().min, torch.finfo(torch.bfloat16).min, 3.4e38])
def test_no_finite_bias_hides_a_key(bias):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 1, 1, 8), torch.randn(2, 1, 1, 20, 8)
    mask = torch.full([20], bias).where(torch.arange(20) < 17, -math.inf)
    found = STAND_INS[F.scaled_dot_product_attention](q, k, v, mask)
    torch.testing.assert_close(found, v[:, :, :17].mean(2, keepdim=True))  # It swamps the scores.


def test_a_query_gets_the_same_bits_whatever_its_neighbours_and_the_spare_capacity():
    torch.manual_seed(0)
    attend = STAND_INS[F.scaled_dot_product_attention]
    q, (k, v) = torch.randn(1, 2, 7, 40), torch.randn(2, 1, 1, 50, 40)
    visible = torch.ones(7, 50, dtype=torch.bool).tril(20)
    alone = [attend(q[:, :1, [t]], k, v, visible[[t]]) for t in range(1, 7)]
    k[:, :, 27:] = v[:, :, 27:] = q[:, :, 0] = math.nan
    together = attend(q, k, v, visible, enable_gqa=True)
    assert together[:, :, 0].isnan().all()
    assert together[:, :1, 1:].equal(torch.cat(alone, 2))


def test_a_cache_is_written_at_each_rows_place_and_never_outside():
    memory, new = torch.zeros(4, 2, 5, 20), torch.randn(2, 2, 1, 20)
    for places in ([3, 0], [-1, 5]):
        index = torch.tensor(places)[:, None, None, None].expand(new.shape)
        assert STAND_INS[Tensor.scatter_](memory[1:3], 2, index, new) is not None
    wanted = torch.zeros_like(memory)
    wanted[1, :, 3], wanted[2, :, 0] = new[0, :, 0], new[1, :, 0]
    assert memory.equal(wanted)


def in_place(x):
    y = torch.zeros_like(x)
    y[:, 1:] += x[:, :-1]
    return F.relu(y.sub_(0.1), inplace=True) + y


def straight_through(x):
    y = x.exp()
    y.data = y.data.round()
    return y + x


def reshaped_in_place(x):
    y = x.cos()
    return y.unsqueeze_(0).transpose_(1, 2).sin().squeeze_(0).T + y[0, :1].T


def gradient(x):
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(F.silu(leaf * leaf).sum(), leaf)[0]


def in_bfloat16(x):
    with torch.autocast("cpu"):
        return F.linear(x, MATRIX).float()


MATRIX = torch.linspace(-1, 1, 400).view(20, 20).sin()
REPEATABLE = {
    "product of a chunk": lambda x: F.linear(x.repeat(1, 2).chunk(2, -1)[1], MATRIX),
    "product of every other": lambda x: F.linear(x.repeat(1, 2)[:, ::2], MATRIX),
    "straight through": straight_through,
    "reshaped in place": reshaped_in_place,
    "gradient": gradient,
    "vmap": torch.vmap(lambda row: F.linear(row * row, MATRIX)),
    "autocast": in_bfloat16,
    "copying view": lambda x: x.T.reshape(x.shape) * 2,
    "in place": in_place,
    "several outputs": lambda x: (top := x.sort(-1)).values + top.indices,
    "integer index": lambda x: x[x[:, 0].argsort()],
    "other options": lambda x: torch.add(x, x, alpha=3).roll(1, 0) + F.gelu(x),
    "broadcast": lambda x: x[:1] + x * x[:, :1],
    "other axes": lambda x: x.sum((0, 1)) + x[None].sum(0) + torch.cat([x, x[:0]]) + x.sum(),
    "other products": lambda x: x @ MATRIX + x[:1] @ MATRIX.T + x[0] @ MATRIX,
    "other types": lambda x: (x.double() * x).float(),
}
UNREPEATABLE = {
    "item": lambda x: x * x[0, 0].item(),
    "condition": lambda x: x if x[0, 0] > 0 else -x,
    "list": lambda x: x * x.tolist()[0][0],
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "mask": lambda x: x * x[x > 0].sum(),
    "nonzero": lambda x: x * len((x > 0).nonzero()),
    "tensor as a place": lambda x: x + x[x[:, 0].argmax()],
    "tensor from tensors": lambda x: x * torch.tensor([x[0, 0]]),
}


@pytest.mark.parametrize("name", REPEATABLE | UNREPEATABLE)
def test_a_recorded_step_is_right_for_new_inputs_or_is_not_replayed(name):
    function = (REPEATABLE | UNREPEATABLE)[name]
    torch.manual_seed(0)
    x, out = torch.randn(3, 20), torch.empty(3, 20)
    replay = Graph().record(lambda: out.copy_(function(x)))
    torch.testing.assert_close(out, function(x))
    assert (replay is None) == (name in UNREPEATABLE)
    for _ in range(3 if replay else 0):
        x.normal_()
        replay()
        torch.testing.assert_close(out, function(x))


def test_a_replay_keeps_its_memory_when_a_weight_is_replaced():
    layer, x, out = torch.nn.Linear(300, 300), torch.ones(300), torch.empty(300)
    wanted, replay = layer(x), Graph().record(lambda: out.copy_(layer(x)))
    layer.double()
    others = [torch.full((300, 300), math.nan) for _ in range(9)]
    replay()
    torch.testing.assert_close(out, wanted)
    del others


@pytest.mark.slow
def test_they_hold_with_narrower_vectors_and_several_threads(repository, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests have narrow vectors already")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    python("-m", "pytest", "-q", "-m", "not slow", __file__, cwd=repository)
