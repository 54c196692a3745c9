import pytest
import torch

import lmloom
from support import random_ids, tiny

SUITED = lmloom.get("kernels", "llvm")().suits(torch.device("cpu"))


@pytest.mark.skipif(not SUITED, reason="needs the kernels of a CPU")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("onednn", [True, False])
def test_large_linear_maps_give_the_same_with_and_without_gradients(monkeypatch, onednn):
    monkeypatch.setattr("lmloom_kernels.backends._ONEDNN", onednn)
    wide = {"width": 1024, "layers": 1, "feed_forward": {"expansion": 0.5, "bias": True}}
    model, ids = lmloom.build(tiny(encoder=wide)).eval(), random_ids(2, 5)
    monkeypatch.setattr("lmloom_kernels.graph.linear", lambda *arguments: None)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    plain = model.log_probs(model.advance(ids)[0])
    with torch.no_grad():
        model.log_probs(model.advance(ids)[0])  # The first product of each kind is checked.
    with torch.no_grad(), torch.profiler.profile(acc_events=True) as profile:
        tuned = model.log_probs(model.advance(ids)[0])
    assert (
        sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 7 * onednn
    )
    torch.testing.assert_close(tuned, plain, rtol=0, atol=1e-4)
