"""The loss in chunks, with other people's weights in it. The oracle is autograd on whole logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmloom
from support import gradients, random_ids, scrambled, tiny


@pytest.fixture
def model(small_chunks):
    model = scrambled(tiny(model={"tie": True})).double()
    model.objective = nn.Linear(1, 1).double()
    model.objective.register_buffer("rows", torch.zeros(()))
    return model


def hidden_and_targets(model):
    batch = lmloom.Batch.from_ids(random_ids(19, 17))
    return batch.pick(model.encode(batch)), batch.pick(batch.targets)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


def learned_temperature(model, hidden):
    return lambda logits, targets: cross_entropy(logits * model.objective.bias.exp(), targets)


def computed_temperature(model, hidden):
    scale = hidden.square().mean() * model.objective.bias.exp()
    return lambda logits, targets: cross_entropy(logits * scale, targets)


def reading_the_matrix(model, hidden):
    return lambda logits, targets: cross_entropy(logits - model.output_matrix.norm(dim=1), targets)


def inner_gradient(model, hidden):
    def row_loss(logits, targets):
        losses = cross_entropy(logits, targets)
        (slope,) = torch.autograd.grad(losses.sum(), logits, create_graph=True)
        return losses + slope.square().sum(-1)

    return row_loss


@pytest.mark.parametrize(
    "make", [learned_temperature, computed_temperature, reading_the_matrix, inner_gradient]
)
def test_all_that_a_row_loss_uses_gets_its_gradient(model, make):
    hidden, targets = hidden_and_targets(model)
    make(model, hidden)(model.logits(hidden), targets).sum().backward()
    expected = gradients(model)
    model.zero_grad()

    hidden, targets = hidden_and_targets(model)
    row_loss = make(model, hidden)

    def counting(logits, targets):
        model.objective.rows += len(targets)
        return row_loss(logits, targets)

    model.loss(hidden, targets, counting).total.backward()
    torch.testing.assert_close(gradients(model), expected)
    assert model.objective.rows == len(targets)


def test_a_second_derivative_is_refused_by_the_loss_and_given_by_the_log_probabilities(model):
    def curvature(total):
        hidden, targets = hidden_and_targets(model)
        (slope,) = torch.autograd.grad(total(hidden, targets), hidden, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.output_matrix)

    with pytest.raises(lmloom.LmloomError, match="no second derivative"):
        curvature(lambda hidden, targets: model.loss(hidden, targets).total)
    torch.testing.assert_close(
        curvature(lambda hidden, targets: -model.token_log_probs(hidden, targets).sum()),
        curvature(lambda hidden, targets: cross_entropy(model.logits(hidden), targets).sum()),
    )


def test_a_function_of_the_logits_may_keep_state(model):
    def scaled(logits, rows):
        model.objective.rows += 1
        return (logits / model.objective.rows.item()).logsumexp(-1)

    hidden = hidden_and_targets(model)[0]
    plain = sum(
        (model.logits(h) / n).logsumexp(-1).sum() for n, h in enumerate(hidden.split(128), 1)
    )
    found = model.map_logits(hidden, scaled).sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, hidden) for each in (found, plain)))
    assert model.objective.rows == 3
