import itertools
import math

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lmloom
from support import (
    DROPOUT,
    ENCODERS,
    LETTERS,
    NORMS,
    assert_parts_equal_one_pass,
    gradients,
    random_ids,
    scrambled,
    tiny,
    train,
)

Softmax = lmloom.get("projection", "softmax")
REGULARIZERS = [part["name"] for part in lmloom.list_parts("regularizer")]


def test_a_fresh_model_is_uniform():
    figures = lmloom.build(tiny()).evaluate({"text": "any text at all"})
    assert figures["perplexity"] == pytest.approx(257)


def test_short_strings_and_long_prefixes_sum_to_one(encoder):
    model = scrambled(tiny("ab" * 20, encoder=encoder, tokenizer=LETTERS))
    strings = [["".join(s) for s in itertools.product("ab", repeat=n)] for n in range(5)]
    scores = model.score(itertools.chain(*strings[:4])) + model.score(strings[4], eos=False)
    assert sum(math.exp(score.log_prob) for score in scores) == pytest.approx(1, abs=1e-5)


def assert_sees_no_future(model):
    ids = random_ids(3, 12)
    outputs = []
    for inputs in (ids, torch.cat([ids[:, :7], 255 - ids[:, 7:]], dim=1)):
        torch.manual_seed(0)
        outputs.append(model.log_probs(model.advance(inputs)[0]))
    torch.testing.assert_close(outputs[0][:, :7], outputs[1][:, :7], rtol=0, atol=0)
    assert not torch.allclose(outputs[0][:, 7], outputs[1][:, 7])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("regularizer", REGULARIZERS)
def test_no_output_sees_the_future(encoder, regularizer, training):
    model = scrambled(tiny(encoder=encoder, regularizer=[regularizer]))
    assert_sees_no_future(model.train(training))


@pytest.mark.parametrize("training", [False, True])
def test_all_regularizers_together_let_nothing_leak_from_the_future(any_encoder, training):
    others = [name for name in REGULARIZERS if not name.endswith("-norm")]
    model = scrambled(tiny(encoder=any_encoder, regularizer=[*NORMS, *others]))
    assert_sees_no_future(model.train(training))


def test_twelve_tokens_as_five_one_and_six_equal_one_pass(any_encoder):
    assert_parts_equal_one_pass(any_encoder)


def padded(*lengths):
    """The padding looks like an EOS."""
    batch = lmloom.Batch.from_rows([[256, *random_ids(n - 1).tolist(), 256] for n in lengths])
    return attrs.evolve(batch, targets=batch.targets.where(batch.real, 256))


def test_padding_changes_nothing_and_a_real_eos_is_scored(encoder):
    model, batch = scrambled(tiny(encoder=encoder)), padded(3, 9)
    assert batch.targets[0, 2] == batch.targets[0, 3] == model.tokenizer.eos
    together = model(batch)
    assert together.terms == 12
    torch.testing.assert_close(together.total, model(padded(3)).total + model(padded(9)).total)


def test_a_batch_with_nothing_to_score_is_harmless(encoder):
    model, batch = scrambled(tiny(encoder=encoder)).train(), padded(5, 5)
    loss = model(attrs.evolve(batch, scored=torch.zeros(2, 5, dtype=torch.bool)))
    loss.mean.backward()
    assert (loss.mean.item(), loss.terms) == (0, 0)
    assert not any(gradient.any() for gradient in gradients(model).values())


class Mixture(Softmax):
    """Two softmaxes, with weights of its own and two calls of the head."""

    def build(self, blueprint):
        return Components(blueprint.width)


class Components(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.second, self.prior = nn.Linear(width, width), nn.Parameter(torch.zeros(2, 1, 1))

    def forward(self, hidden, head):
        both = torch.stack([head(hidden), head(self.second(hidden))]).log_softmax(-1)
        return (both + self.prior.log_softmax(0)).logsumexp(0)


class Large(lmloom.Tokenizer):
    vocabulary = [b"?"] * 49_999

    def tokenize(self, text):
        return [ord(character) * 97 % 49_999 for character in text]


def plain_loss(model, batch):
    hidden = model.encode(batch).flatten(0, 1)
    return F.cross_entropy(model.logits(hidden), batch.targets.flatten(), reduction="sum")


@pytest.mark.parametrize("projection", [Softmax(), Mixture()], ids=["softmax", "mixture"])
@pytest.mark.parametrize("options", [{"tie": True}, {"bias": False}], ids=["tied", "unbiased"])
def test_chunks_give_the_plain_loss_and_every_gradient(small_chunks, projection, options):
    model = scrambled(tiny(projection=projection, model=options)).double()
    batch = lmloom.Batch.from_ids(random_ids(19, 17))
    sizes = model.map_logits(torch.zeros(19 * 16, 16).double(), lambda z, _: z[:, 0] * 0 + len(z))
    assert sizes.unique().tolist() == [48, 128]

    def per_token():
        return -model.token_log_probs(
            batch.pick(model.encode(batch)), batch.pick(batch.targets)
        ).sum()

    results = []
    for loss in (lambda: plain_loss(model, batch), lambda: model(batch).total, per_token):
        model.zero_grad()
        (value := loss() * 0.37).backward()
        results.append({"loss": value.detach(), **gradients(model)})
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(results[2], results[0])


def test_chunks_in_mixed_precision_stay_near_the_plain_gradient():
    model = scrambled(tiny(tokenizer=Large(), encoder={"layers": 1}))
    batch = lmloom.Batch.from_ids(random_ids(9, 17, high=50_000))
    (exact,) = torch.autograd.grad(plain_loss(model, batch), model.head.weight)
    with torch.autocast("cpu", torch.bfloat16):
        total = model(batch).total
    (mixed,) = torch.autograd.grad(total, model.head.weight)
    assert (mixed - exact).norm() < 0.1 * exact.norm()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_the_whole_matrix_of_tokens_by_vocabulary_never_exists():
    text = "abcdefgh" * 256
    spec = tiny(
        text, tokenizer=Large(), data={"validation": 0.5}, train={"steps": 1, "batch_size": 64}
    )
    with LargestTensor() as largest:
        train(spec).score(text[:1024])
    assert 50_000 * 16 <= largest.size <= 50_000 * 1024 / 8


def test_one_hot_inputs_reach_an_encoder_that_takes_any_width():
    model = lmloom.build(tiny(encoder=ENCODERS["lstm"], model={"embedding": "one-hot"}))
    assert model.embedding(torch.tensor([3])).tolist() == torch.eye(257)[[3]].tolist()
    assert not list(model.embedding.parameters())


def test_tied_one_hot_logits_are_the_encoding_itself(encoder):
    options = {"embedding": "one-hot", "tie": True, "bias": False}
    encoder = {"type": encoder["type"], "width": 5}
    model = scrambled(tiny("abcd" * 9, tokenizer=LETTERS, encoder=encoder, model=options))
    hidden = model.advance(random_ids(1, 4, high=5))[0][0]
    torch.testing.assert_close(model.logits(hidden), hidden)


def test_tying_unequal_widths_is_refused():
    with pytest.raises(lmloom.LmloomError, match=r"width 257.*have 16"):
        lmloom.check(tiny(model={"embedding": "one-hot", "tie": True}))


@pytest.mark.parametrize(
    ("init", "deviation"),
    [
        ("normal", 0.05),
        ("uniform", 0.05),
        ("xavier", math.sqrt(2 / (257 + 16))),
        ("kaiming", math.sqrt(2 / 16)),
        ("orthogonal", math.sqrt(1 / 257)),
    ],
)
def test_each_initialisation_has_its_spread_and_spares_the_gains(init, deviation):
    scale = {"init_scale": 0.05} if init in ("normal", "uniform") else {}
    model = lmloom.build(tiny(model={"init": init, **scale}))
    assert model.head.weight.std().item() == pytest.approx(deviation, rel=0.05)
    assert model.encoder.norm.weight.eq(1).all()


def test_each_parameter_has_one_role():
    roles = {weight.name: weight.role for weight in lmloom.build(tiny()).weights()}
    assert roles["embedding.weight"] == "embedding"
    assert roles["encoder.layers.0.attention.query.weight"] == "hidden"
    assert (roles["head.weight"], roles["head.bias"]) == ("output", "vector")


def test_an_unknown_site_is_refused():
    with pytest.raises(lmloom.LmloomError, match=r'no site "ouput". Did you mean "output"'):
        lmloom.check(tiny(regularizer=[{"type": "dropout", "sites": ["ouput"]}]))


class Everywhere(lmloom.Regularizer):
    def retarget(self, targets, classes):
        return 0.9 * F.one_hot(targets, classes) + 0.1 / classes

    def logit_penalty(self, logits):
        return logits.square().mean(-1)

    def prediction_penalty(self, log_probs):
        return log_probs.exp().amax(-1)


def test_regularizers_add_to_the_training_loss_and_to_no_other():
    model, batch = (
        scrambled(tiny(regularizer=[Everywhere()])),
        lmloom.Batch.from_ids(random_ids(2, 9)),
    )
    logits, targets = model.logits(model.encode(batch).flatten(0, 1)), batch.targets.flatten()
    smoothed = F.cross_entropy(logits, targets, label_smoothing=0.1)
    penalties = logits.square().mean() + logits.softmax(-1).amax(-1).mean()
    torch.testing.assert_close(model.train()(batch).mean, smoothed + penalties)
    torch.testing.assert_close(model.eval()(batch).mean, F.cross_entropy(logits, targets))


def test_building_leaves_the_callers_random_numbers_alone():
    before = torch.get_rng_state()
    train(tiny(regularizer=DROPOUT))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_tokenizer_that_needs_fitting_needs_data():
    with pytest.raises(lmloom.LmloomError, match="has to be fitted"):
        lmloom.build({"tokenizer": "char"})
    fitted = lmloom.get("tokenizer", "char")(unseen="error").fit(["abc"])
    assert lmloom.build({"tokenizer": fitted}).tokenizer.size == 4


class Tempered(Softmax):
    def build(self, blueprint):
        return Temperature()


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = nn.Parameter(torch.ones(()))

    def forward(self, hidden, head):
        lmloom.report("heat", self.t**2, weight=1)
        return head(hidden) / self.t


class PerToken(lmloom.Objective):
    def loss(self, model, batch):
        log_probs = model.token_log_probs(
            batch.pick(model.encode(batch)), batch.pick(batch.targets)
        )
        return lmloom.Loss(-log_probs.sum(), len(log_probs))


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("objective", ["mle", PerToken()])
def test_a_projections_penalty_does_not_depend_on_the_chunks(small_chunks, objective, rows):
    model = lmloom.build(tiny(projection=Tempered(), objective=objective))  # Its logits are 0.
    loss = model(lmloom.Batch.from_ids(random_ids(rows, 17))).mean
    loss.backward()
    assert (loss.item(), model.projection.t.grad.item()) == pytest.approx((math.log(257) + 1, 2))


def test_rows_longer_than_the_context_are_refused():
    model = lmloom.build(tiny(encoder={"type": "transformer", "positions": "learned"}))
    with pytest.raises(lmloom.LmloomError, match=r"17 tokens do not fit in model\.context = 16"):
        model(lmloom.Batch.from_ids(random_ids(1, 18)))


def test_a_target_too_unlikely_for_a_probability_keeps_its_loss(small_chunks):
    model, batch = scrambled(tiny()), lmloom.Batch.from_ids(random_ids(19, 17))
    model.head.bias.data[0] = 200
    torch.testing.assert_close(model(batch).total, plain_loss(model, batch))


DECAY = [{"type": "weight-decay", "strength": 0.5}]


def test_calling_the_model_is_refused_where_training_would_prepare_the_batch():
    model = lmloom.build(tiny(objective="scheduled-sampling"))
    batch = lmloom.Batch.from_ids(random_ids(2, 9))
    with pytest.raises(lmloom.LmloomError, match=r"ScheduledSampling.*training_losses"):
        model(batch)
    assert model.eval()(batch).terms == 16


def test_calling_the_model_has_the_weight_penalty_in_training_alone():
    batch, found = lmloom.Batch.from_ids(random_ids(2, 9)), []
    plain, decayed = (scrambled(tiny(regularizer=regularizer)) for regularizer in ([], DECAY))
    assert plain(batch).total == decayed(batch).total
    for model in (plain, decayed):
        model.train()(batch).mean.backward()
        found.append(gradients(model)["head.weight"])
    torch.testing.assert_close(found[1] - found[0], 0.5 * decayed.head.weight)


def test_training_losses_have_the_weight_penalty():
    batch, found = lmloom.Batch.from_ids(random_ids(2, 9)), []
    for regularizer in ([], DECAY):
        model = scrambled(tiny(regularizer=regularizer)).train()
        (loss,) = model.training_losses(batch)
        loss.backward()
        found.append(gradients(model)["head.weight"])
    torch.testing.assert_close(found[1] - found[0], 0.5 * model.head.weight)


def test_training_losses_are_of_the_prepared_batch():
    model = scrambled(tiny(objective={"type": "scheduled-sampling", "end": 1})).train()
    batch = lmloom.Batch.from_ids(random_ids(2, 9))
    early, late = (next(model.training_losses(batch, done)) for done in (0, 1))
    assert early == model.spec.objective.loss(model, batch).mean != late
