import math
from pathlib import Path

import attrs
import pytest
import torch
from torch import nn

import lmloom
from lmloom_analysis import exposure, gradients, neighbors, tightness
from support import ENCODERS, MASKED, random_ids, scrambled, sentences, slow, tiny, train

RELU = {"type": "rnn", "width": 16, "activation": "relu"}
QUICK = {"samples": 2, "max_tokens": 2}


@attrs.frozen
class Letters(lmloom.Tokenizer):
    letters: str = "a"

    @property
    def vocabulary(self):
        return [letter.encode() for letter in self.letters]

    def tokenize(self, text):
        return [self.letters.index(letter) for letter in text]


@torch.no_grad()
def by_hand(encoder, letters="a", **weights):
    """A model whose weights are zero, but for those whose names end as given."""
    model = lmloom.build(tiny(letters * 50, tokenizer=Letters(letters), encoder=encoder))
    for name, parameter in model.named_parameters():
        ends = (v for end, v in weights.items() if name.replace(".", "_").endswith(end))
        parameter.copy_(torch.as_tensor(next(ends, 0)))
    return model


@pytest.mark.slow
def test_the_leaking_model_ends_with_probability_0_702():
    """Its state counts the steps, so p(EOS) at step t is 1 / (e^t + 1)."""
    counter = {"weight_hh_l0": 1, "bias_hh_l0": 1, "head_weight": [[1], [0]], "head_bias": [-1, 0]}
    found = tightness(by_hand(RELU | {"width": 1}, **counter), samples=10_000, max_tokens=12)
    assert found["ended"][0] == pytest.approx(0.5, abs=0.015)  # three standard errors
    assert found["ended"][-1] == pytest.approx(0.7020, abs=0.014)
    assert (found["verdict"], found["distance_from_eos"], found["eos_lower_bound"]) == (
        "not-guaranteed",
        1,
        0,
    )


def test_the_bound_has_its_hand_worked_value():
    weights = {"head_weight": [[3, 0, 4, 0], [0, 0, 0, 0]], "head_bias": [1, 0]}
    model = by_hand({"type": "gru", "width": 4}, **weights)
    found = tightness(model, temperature=2, **QUICK)
    assert (found["verdict"], found["distance_from_eos"], found["encoder_bound"]) == ("tight", 5, 2)
    assert found["eos_lower_bound"] == pytest.approx(1 / (1 + math.exp((2 * 5 + 1) / 2)))


@pytest.mark.parametrize(
    "tables",
    [
        *({"encoder": each} for each in ENCODERS.values()),
        {"encoder": RELU, "regularizer": [{"type": "layer-norm"}, {"type": "dropout"}]},
        {"encoder": ENCODERS["gru"], "regularizer": [{"type": "batch-norm"}]},
        {"head": {"transform": "gelu"}, "projection": {"temperature": 0.5}},
        {"head": {"norm": True}, "model": {"tie": True}},
    ],
)
def test_the_bound_is_never_above_a_measured_value(tables):
    model = scrambled(tiny(**tables))
    found = tightness(model, **QUICK)
    with torch.no_grad():
        hidden = model.advance(random_ids(64, 16))[0]
        least = model.log_probs(hidden)[..., model.tokenizer.eos].min()
        assert model.head.transform(hidden).norm(dim=-1).max() <= found["encoder_bound"]
    assert found["verdict"] == "tight"
    assert -math.inf < found["log_eos_lower_bound"] <= least


@pytest.mark.parametrize(
    ("tables", "options", "reason"),
    [
        ({"encoder": RELU}, {}, "no known bound"),
        ({"projection": "sparsemax"}, {}, "sparsemax promises"),
        ({"projection": "entmax"}, {}, "entmax promises"),
        ({}, {"top_k": 5}, "pass over EOS"),
        ({}, {"top_p": 0.9}, "pass over EOS"),
        ({}, {"temperature": 0}, "pass over EOS"),
        ({}, {"decoder": "beam"}, "beam may pass over"),
    ],
)
def test_what_spoils_the_guarantee_is_named(tables, options, reason):
    found = tightness(scrambled(tiny(**tables)), **QUICK, **options)
    assert (found["verdict"], found["eos_lower_bound"]) == ("not-guaranteed", 0)
    assert reason in found["reason"]


class LinearRecurrence(nn.Module):
    def __init__(self, radius):
        super().__init__()
        basis = torch.randn(4, 4)
        spectrum = torch.diag(radius * torch.tensor([1, 0.3, -0.2, 0.1]))
        self.matrix = nn.Parameter(basis @ spectrum @ basis.inverse())

    def forward(self, inputs, layout, state):
        states = [inputs[:, 0]]
        for x in inputs.unbind(1)[1:]:
            states.append(states[-1] @ self.matrix.T + x)
        return torch.stack(states, 1), None


@attrs.frozen
class Linear(lmloom.Encoder):
    radius: float
    width: int = 4

    def build(self, blueprint):
        return LinearRecurrence(self.radius)


@pytest.mark.parametrize("radius", [0.3, 0.9, 1.1])
def test_a_linear_rnns_gradient_follows_its_spectral_radius(radius):
    model = lmloom.build(tiny(encoder=Linear(radius), model={"context": 48}))
    nn.init.normal_(model.head.weight, generator=torch.Generator().manual_seed(0))
    found = gradients(model)
    assert found["norms"][41] / found["norms"][40] == pytest.approx(radius, rel=1e-3)
    assert found["rate"] == pytest.approx(radius, rel=0.02)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_exposure_has_its_hand_worked_values():
    """Whatever came before, p is (1/2, 1/4, 1/4), so a greedy model writes only "a"."""
    model = by_hand(ENCODERS["gru"], "ab", head_bias=[math.log(2), 0, 0])
    Path("true.txt").write_text("abbbbbab")
    found = exposure(model, "true.txt", length=6, temperature=0)
    in_bits = {side: [x / math.log(2) for x in found[side]["surprisal"]] for side in found}
    assert in_bits == {"true": pytest.approx([2, 2, 1, 2]), "own": pytest.approx([1] * 6)}
    assert found["own"]["entropy"] == pytest.approx([1.5 * math.log(2)] * 6)
    assert found["true"]["repetition"] == [0, 1, 0, 0]  # bbbb, a second time
    assert found["own"]["repetition"] == [0, 0, 0, 0, 1, 1]


def test_a_models_own_samples_surprise_it_as_much_as_its_entropy(encoder):
    own = exposure(scrambled(tiny(sentences(3000), encoder=encoder)), length=12, samples=256)["own"]
    assert sum(own["surprisal"]) == pytest.approx(sum(own["entropy"]), rel=0.02)


def test_neighbors_are_ranked_by_cosine():
    rows = [[1, 0], [30, 40], [-2, 0], [4, 3]]
    model = by_hand(RELU | {"width": 2}, "abc", head_weight=rows, bias_hh_l0=[0, 7])

    def nearest(*query, **options):
        found = neighbors(model, *query, **options)["neighbors"]
        return [(each["text"], round(each["similarity"], 6)) for each in found]

    assert nearest("a") == [("<EOS>", 0.8), ("b", 0.6), ("c", -1)]
    assert nearest(given="ab", top=2) == [("b", 0.8), ("<EOS>", 0.6)]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        slow("tightness", "verdict"),
        ("gradients", "norms"),
        ("exposure", "own"),
        ("neighbors", "query"),
    ],
)
def test_each_has_a_table_json_and_a_plot(cli, run, name, field):
    assert len(cli("inspect", name, "run", "--plot=plot.png").splitlines()) > 4
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert field in cli("inspect", name, "run", "--json")[0]
    assert ".png" in cli("inspect", name, "run", "--plot=plot.doc", status=2)


def test_what_cannot_be_inspected_is_refused_with_the_reason(cli):
    train(tiny(**MASKED), "masked")
    train(tiny(), "run")
    assert "predict the next token" in cli("inspect", "tightness", "masked", status=2)
    assert "no single symbol" in cli("inspect", "neighbors", "run", "dog", status=2)
    assert "Name a file" in cli("inspect", "exposure", "run", status=2)
    assert "at least 1" in cli("inspect", "gradients", "run", "--length=0", status=2)
    assert cli("inspect", "gradients", "run", "--json")[0]["source"] == "samples"


def test_a_decoder_with_its_own_loop_inherits_no_guarantee():
    class Endless(lmloom.get("decoder", "sampling")):
        def write(self, model, ids, length, random):
            return iter([0] * length)

    found = tightness(scrambled(tiny()), **QUICK, decoder=Endless())
    assert (found["verdict"], found["ended"][-1]) == ("not-guaranteed", 0)
