import pytest
import torch

import lmloom
from lmloom_regularizers.dropout import Dropout
from support import tiny


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_dropout_zeroes_its_share_and_rescales_the_rest(rate):
    torch.manual_seed(0)
    drop, x = Dropout(rate=rate).build("output", 99), torch.ones(31, 33, 99, requires_grad=True)
    y = drop(x, lmloom.Layout())
    assert y.eq(0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(drop(x, lmloom.Layout()), y)
    assert drop.eval()(x, lmloom.Layout()) is x


@pytest.mark.parametrize(
    ("sites", "outer", "inner"), [(None, 1, 1), (("hidden",), 0, 1), ((), 0, 0)]
)
def test_dropout_goes_where_it_is_told(encoder, sites, outer, inner):
    model = lmloom.build(tiny(encoder=encoder, regularizer=[Dropout(sites=sites)]))
    assert len(model.embedding_site) == len(model.output_site) == outer
    assert any(hasattr(module, "rate") for module in model.encoder.modules()) == inner
