import math

import entmax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lmloom_projections.entmax import Entmax, Sparsemax
from lmloom_projections.softmax import Softmax

PARTS = {"sparsemax": Sparsemax(), "1.5": Entmax(), "1.2": Entmax(alpha=1.2)}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)


def logits_of(*shape, scale=1.0):
    generator = torch.Generator().manual_seed(0)
    return (scale * torch.randn(shape, generator=generator, dtype=torch.float64)).requires_grad_()


def probabilities(part, values, dtype=torch.float32):
    return part.log_probs(torch.tensor(values, dtype=dtype)).exp().tolist()


def test_sparsemax_by_hand():
    assert probabilities(Sparsemax(), [1, 0.5, -math.inf]) == pytest.approx([0.75, 0.25, 0])
    assert probabilities(Sparsemax(), [1.37e8, 1.60e8]) == [0, 1]


def test_the_jacobian_of_sparsemax():
    logits = torch.tensor([1, 0.5, -3])
    jacobian = torch.autograd.functional.jacobian(lambda x: Sparsemax().log_probs(x).exp(), logits)
    torch.testing.assert_close(jacobian, torch.tensor([[0.5, -0.5, 0], [-0.5, 0.5, 0], [0, 0, 0]]))


@each_part
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_a_row_of_minus_infinity_do_no_harm(part, dtype):
    rows = [[-1000, -1000, -1024], [-math.inf] * 3]
    assert probabilities(part, rows, dtype) == [
        pytest.approx([0.5, 0.5, 0]),
        pytest.approx([1 / 3] * 3),
    ]
    logits = torch.tensor(rows, dtype=dtype, requires_grad=True)
    loss = part.loss(logits, torch.tensor([0, 1]))
    assert loss.isfinite().all()
    assert torch.autograd.grad(loss.sum(), logits)[0].isfinite().all()


@each_part
def test_a_support_of_any_size_is_exact(part):
    sizes = [1, 31, 32, 33, 300, 3000, 9000]
    logits = torch.tensor([[0.0] * n + [-99.0] * (9000 - n) for n in sizes])
    expected = torch.tensor([[1 / n] * n + [0] * (9000 - n) for n in sizes])
    torch.testing.assert_close(part.log_probs(logits).exp(), expected)


@each_part
@pytest.mark.parametrize(("size", "scale"), [(7, 1), (2000, 3), (2000, 0.02)])
def test_values_losses_and_gradients_agree_with_the_entmax_package(part, size, scale):
    logits, weights = logits_of(5, size, scale=scale), logits_of(size).detach()
    targets = torch.arange(5)
    project, loss = {
        2: (entmax.sparsemax, entmax.sparsemax_loss),
        1.5: (entmax.entmax15, entmax.entmax15_loss),
        1.2: (
            lambda x: entmax.entmax_bisect(x, 1.2),
            lambda x, y: entmax.entmax_bisect_loss(x, y, 1.2),
        ),
    }[part.alpha]
    for ours, theirs in [
        (part.log_probs(logits).exp() * weights, project(logits) * weights),
        (part.loss(logits, targets), loss(logits, targets)),
    ]:
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(v.sum(), logits) for v in (ours, theirs)))


@each_part
def test_gradcheck(part):
    logits, soft = logits_of(2, 3, 6), logits_of(6, 3, 2).detach().permute(2, 1, 0).softmax(-1)
    assert torch.autograd.gradcheck(lambda x: part.log_probs(x).exp(), logits)
    assert torch.autograd.gradcheck(lambda x: part.loss(x, soft), logits)
    assert torch.autograd.gradcheck(lambda x: part.loss(x, soft.argmax(-1)), logits)


@given(
    st.lists(st.floats(-20, 20), min_size=2, max_size=9), st.floats(1, 2).map(lambda a: round(a, 2))
)
def test_the_loss_has_gradient_p_minus_q_and_is_zero_at_p(values, alpha):
    part, logits = (
        Entmax(alpha=alpha),
        torch.tensor([values], dtype=torch.float64, requires_grad=True),
    )
    p, q = part.log_probs(logits).exp().detach(), torch.full_like(logits, 1 / len(values))
    torch.testing.assert_close(torch.autograd.grad(part.loss(logits, q), logits)[0], p - q)
    assert p.sum().item() == pytest.approx(1)
    assert part.loss(logits, p).item() == pytest.approx(0, abs=1e-9)


def test_the_loss_of_sparsemax_follows_its_formula():
    x, q = logits_of(6), torch.tensor([0.5, 0, 0.2, 0.3, 0, 0], dtype=torch.float64)
    p = entmax.sparsemax(x)
    torch.testing.assert_close(Sparsemax().loss(x, q), p @ x - p @ p / 2 - q @ x + q @ q / 2)


def test_entmax_runs_from_softmax_to_sparsemax():
    x = logits_of(4, 9)
    for alpha, end in [(1, Softmax()), (1.001, Softmax()), (1.999, Sparsemax())]:
        near = Entmax(alpha=alpha).log_probs(x).exp()
        torch.testing.assert_close(near, end.log_probs(x).exp(), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("target", "zeros", "perplexity", "score", "divergence"),
    [(0, 0, 2.039, 0.75, 0.2158), (2, 1, 104, 0.25, 0.6931)],
)
def test_the_figures_of_a_sparse_model(target, zeros, perplexity, score, divergence):
    part = Sparsemax(epsilon=0.01)
    sums = part.measure(torch.tensor([[1.0, 1, -5, -5]] * 2), torch.tensor([target] * 2))
    figures = part.figures({"rows": 2, **{name: float(value) for name, value in sums.items()}})
    del figures["projection_loss"]
    expected = {
        "epsilon_perplexity": perplexity,
        "sparsemax_score": score,
        "jensen_shannon": divergence,
    }
    assert figures == pytest.approx({"zero_probability_tokens": 2 * zeros, **expected}, rel=3e-4)
