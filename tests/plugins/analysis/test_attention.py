"""`inspect attention`. The oracles are the formula by hand, and transformers."""

from pathlib import Path

import attrs
import pytest
import torch
import transformers
from torch import nn

import lmloom
from lmloom_analysis import attention
from lmloom_huggingface import export
from lmloom_transformer import AttentionMod, Residual
from support import ENCODERS, MASKED, OPEN_TRANSFORMERS, scrambled, tiny


def weights_of(model, text="the dog", **chosen):
    return torch.tensor([each["weights"] for each in attention(model, text, **chosen)["maps"]])


def test_the_maps_are_those_of_transformers():
    encoder = {"heads": 4, "norm": "rms", "feed_forward": {"gated": True}}
    encoder["attention"] = {"qk_norm": False, "kv_heads": 2}
    model = scrambled(tiny(encoder=encoder, model={"bias": False}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        export(model, "out"), attn_implementation="eager"
    )
    found = theirs(torch.tensor([[model.tokenizer.bos, *b"the dog"]]), output_attentions=True)
    torch.testing.assert_close(weights_of(model), torch.cat(found.attentions, 1)[0].detach())
    torch.testing.assert_close(
        weights_of(model, layers=[1], heads=[2]), found.attentions[1][0, 2:3]
    )


@attrs.frozen
class Halved(AttentionMod):
    def softmax(self, scores):
        return scores.isfinite() / scores.isfinite().sum(-1, keepdim=True) / 2


def test_a_map_has_the_mods_and_the_window():
    model = scrambled(tiny(encoder={"attention": {"mods": [Halved()], "window": 2}}))
    wanted = torch.tensor([[0.5, 0, 0], [0.25, 0.25, 0], [0, 0.25, 0.25]])
    torch.testing.assert_close(weights_of(model, "ab"), wanted.expand(4, 3, 3))


@pytest.mark.parametrize("name", OPEN_TRANSFORMERS)
def test_looking_changes_nothing(name):
    model = scrambled(tiny(encoder=OPEN_TRANSFORMERS[name]))
    before, seen = model.encodings("the dog"), []
    dot_product = next(module for module in model.modules() if hasattr(module, "observed"))
    with dot_product.observed(seen.append):
        torch.testing.assert_close(model.encodings("the dog"), before)
    found = attention(model, "the dog")["maps"]
    assert torch.tensor(found[0]["weights"]).allclose(seen[0][0, 0], atol=1e-6)
    assert {each["layer"] for each in found} == ({2} if name == "hybrid" else {0, 1})
    assert not weights_of(model).triu(1).any()


def test_a_masked_model_looks_both_ways_and_at_its_eos():
    weights = weights_of(scrambled(tiny(**MASKED)), "ab")
    assert weights.shape[1:] == (4, 4)
    assert weights.all()


@pytest.mark.parametrize("layers", [2, 8])
def test_the_command_prints_and_draws(cli, layers):
    scrambled(tiny(encoder={"layers": layers})).save("run")
    printed = cli("inspect", "attention", "run", "a $b$", "--plot", "maps.svg")
    assert len(printed.splitlines()) == 2 * layers + 3
    assert "head" in Path("maps.svg").read_text()
    (found,) = cli("inspect", "attention", "run", "ab", "--layer", 1, "--json")
    assert (found["tokens"], len(found["maps"])) == (["BOS", "a", "b"], 2)


@pytest.mark.parametrize(
    ("encoder", "text", "chosen", "message"),
    [
        ("lstm", "a", {}, "no attention"),
        ("transformer", "", {}, "the text is empty"),
        ("transformer", "a" * 16, {}, "17 tokens, and a map can have 16"),
        ("transformer", "a", {"layers": [2]}, "Choose from: 0, 1"),
        ("transformer", "a", {"heads": [-1]}, "head -1 has no map"),
    ],
)
def test_what_has_no_map_is_refused(encoder, text, chosen, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        attention(lmloom.build(tiny(encoder=ENCODERS[encoder])), text, **chosen)


def test_a_layer_that_is_called_twice_has_two_sets_of_maps():
    class Twice(nn.Module):
        def forward(self, x, layers, layout):
            return layers[0](layers[0](x))

    class Looped(Residual):
        def build(self, blueprint, transformer):
            return Twice()

    model = scrambled(tiny(encoder={"layers": 1, "residual": Looped()}))
    maps = attention(model, "the", heads=[0])["maps"]
    assert [(one["layer"], one["call"]) for one in maps] == [(0, 0), (0, 1)]
