"""Our own parts keep the laws, and each law catches a part that is wrong in its way."""

import contextlib
import math
import random
import re
from pathlib import Path
from typing import Literal

import attrs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmloom
from lmloom_devkit.cases import BENCHES, cases
from lmloom_transformer import AttentionMod, Norm, Positions, Residual

test_our_own_parts = lmloom.testing.law_tests(*(plugin["name"] for plugin in lmloom.list_plugins()))

Byte = lmloom.get("tokenizer", "byte")
MLE = lmloom.get("objective", "mle")
Softmax = lmloom.get("projection", "softmax")


def part(base, **members):
    """A subclass of `base`, with nothing wrong but what `members` bring."""
    return attrs.frozen(type("Wrong", (base,), {"__doc__": "Wrong on purpose.", **members}))()


class Applying(nn.Module):
    """One linear map, a count of its calls that is saved nowhere, and a `forward` from outside."""

    def __init__(self, width, function):
        super().__init__()
        self.linear, self.function, self.calls = nn.Linear(width, width), function, 0

    def forward(self, *arguments):
        self.calls += self.training
        return self.function(self, *arguments)


def encoder(outputs, state=lambda y: None, **members):
    def forward(module, x, layout, before):
        return (y := outputs(module, module.linear(x))), state(y)

    return part(lmloom.Encoder, width=8, build=lambda _, b: Applying(8, forward), **members)


def stray_without_autocast(module, x):
    with torch.autocast(x.device.type, enabled=False):
        return x + torch.ones(8)


def regularizer(outputs):
    def build(self, site, width):
        return Applying(width, lambda module, x, layout: outputs(module, x))

    return part(lmloom.Regularizer, build=build)


def projection(log_probs):
    return part(lmloom.Projection, log_probs=lambda self, z: log_probs(z))


def objective(change):
    return part(MLE, loss=lambda *a: lmloom.Loss(*change(*MLE.loss(*a))))


def optimizer(make, **members):
    return part(lmloom.Optimizer, build=lambda _, weights: make(weights), **members)


def sgd(weights, **options):
    return torch.optim.SGD([weight.parameter for weight in weights], **{"lr": 0.1} | options)


@attrs.frozen
class Doubling(Softmax):
    """Its converter acts again each time that the option is read."""

    gain: float = attrs.field(default=1.0, converter=lambda gain: 2 * gain)


@attrs.frozen
class Undocumented(Softmax):
    pass


@attrs.frozen
class Forgetful(Byte):
    """What it learns is an option, so fitting leaves nothing to save."""

    shift: int = 0

    def fit(self, sample):
        return attrs.evolve(self, shift=1)

    def tokenize(self, text):
        return [(byte + self.shift) % 256 for byte in super().tokenize(text)]


class Unsaved(torch.optim.SGD):
    """Counts its steps outside `state`."""

    steps = 0

    def step(self):
        self.steps += 1
        for _ in range(self.steps):
            super().step()


def shrink_in_place(self, weights):
    for weight in weights:
        weight.parameter.data *= 0.9
    return {}


def measure_with_a_penalty(self, model, batch):
    sums = MLE.measure(self, model, batch)
    return sums | {"nats": sums["nats"] + 0.1 * sums["rows"]}


def two_ahead(self, model, batch):
    return model.loss(batch.pick(model.encode(batch)), batch.pick(batch.targets.roll(-1, 1)))


def penalising_all(module, x):
    lmloom.report("size", x.square().mean(), weight=0.1)
    return x


def past_the_prefix(module, x, layout, state):
    return module.linear(x) + x[:, : layout.prefix.max() + 1].sum(1, keepdim=True), None


def in_float32(module, x):
    return torch.zeros(x.shape, device=x.device).index_add(0, torch.arange(len(x)).to(x.device), x)


def centre_the_rows(module, hidden, head):
    return head(module.linear(hidden - hidden.mean(0)))


def rooted(z):
    return (z + z.abs().sqrt()).log_softmax(-1)


def head(**members):
    numbers = {
        "targets": lambda _, example: [*map(float, example.targets)],
        "loss": lambda _, outputs, targets: (outputs[:, 0] - targets).square(),
    }
    return part(lmloom.Head, **numbers | members)


def uncut(self, example, ids, framing):
    yield lmloom.Row(ids[0], [0], self.targets(example) or [-1], 0)


def loader(items, **members):
    def build(self, dataset, rows, steps, seed):
        return lambda step: dataset.batch([n % len(dataset) for n in items(rows)])

    return part(lmloom.Loader, build=build, **members)


def counted_by_the_class(module, x):
    Applying.passes = getattr(Applying, "passes", 0) + 1
    return x + Applying.passes * (Applying.passes > 3)


def add_a_layer(self, model):
    model.output_site.append(Applying(16, lambda module, x, layout: module.linear(x)))


def drop_the_layer(self, weights):
    return {name: weight for name, weight in weights.items() if "output_site" not in name}


def leave_on(self, model):
    return contextlib.nullcontext()


def adapter(apply):
    return part(lmloom.Adapter, apply=lambda _, model: apply(model))


def scale_by_the_first_weight(model):
    factor = model.encoder.mix.weight.flatten()[0].item()
    model.encoder.mix.register_forward_hook(lambda module, inputs, outputs: outputs * factor)


def placed(outputs, **members):
    def forward(module, x, layout, state):
        return outputs(module.linear(x), layout), None

    return part(lmloom.Encoder, width=8, build=lambda _, b: Applying(8, forward), **members)


def by_the_first_rows_positions(x, layout):
    return x + (torch.arange(5) if layout.positions is None else layout.positions[0])[:, None]


def by_one_count(module, x, layout, state):
    places = (0 if state is None else state[0]) + torch.arange(x.shape[1])[:, None]
    return module.linear(x) + places, (places[-1] + 1).expand(len(x))


def embedding(outputs):
    def build(self, blueprint):
        ones = torch.ones(blueprint.width)
        return Applying(blueprint.width, lambda m, ids: outputs(m.linear(ids[..., None] * ones)))

    return part(lmloom.Embedding, build=build)


def processor(adjust):
    return part(lmloom.Processor, adjust_log_probs=lambda _, scores, live: adjust(scores))


def kernels(**members):
    return part(lmloom.Kernels, suits=lambda _, device: True, **members)


def drafter(function):
    return part(lmloom.Drafter, draft=lambda _, model, *given: function(*given))


def measure_half(self, model, batch):
    return {"nats": MLE().measure(model, batch)["nats"] / 2}


WRONG = [
    ("positions", placed(by_the_first_rows_positions, honours=("positions",)), "beside rows"),
    ("documents", placed(lambda x, _: x.cumsum(1), honours=("documents",)), "in one row"),
    (
        "capacity",
        part(
            lmloom.Encoder,
            width=8,
            honours=("capacity",),
            build=lambda _, b: Applying(8, by_one_count),
        ),
        "one batch",
    ),
    (
        "products",
        kernels(linear=lambda _, x, w, bias, scales: F.linear(x, w.float(), bias)),
        "int8",
    ),
    ("replays", kernels(capture=lambda _, step: step), "in two steps"),
    ("lengths", placed(lambda x, _: x[:, :16] + x, extrapolates=True), "must match the size"),
    ("stepping", embedding(lambda x: x.cumsum(1)), "a token at a time"),
    ("gradients", embedding(lambda x: x.round()), "gets no gradient"),
    ("distribution", processor(lambda scores: 0 * scores), "best scores are .*nan"),
    ("rows", processor(lambda scores: scores - scores.amax(0).clamp(min=-9)), "among 3"),
    ("rows", head(rows=uncut), "has 520 ids, not 16"),
    ("blind", head(texts=lambda _, example: ["".join(example.targets) + "a"]), "in `predict`"),
    ("padding", head(pool=lambda _, module, hidden, batch: hidden.mean(1)), "a short example"),
    ("sums", head(loss=lambda _, outputs, targets: (outputs - targets).square()), "batch's total"),
    ("learns", head(loss=lambda _, outputs, targets: 0 * outputs[:, 0] + 1), "from 1 to 1"),
    ("rows", loader(lambda rows: range(min(rows, 8))), "has 8 items, not 40"),
    ("rows", loader(range, shape=lambda _, done, n, context: (2 * n, context)), "1 items, not 2"),
    ("rows", loader(range, shape=lambda _, done, n, context: (n, 4)), "of 16, not of 4"),
    (
        "constrains",
        part(lmloom.Regularizer, constrain=lambda _, w: w.parameter.mul_(0.9)),
        "second",
    ),
    ("constrains", part(lmloom.Regularizer, constrain=lambda _, w: w.parameter / 2), "as it was"),
    ("repeatable", loader(lambda rows: np.random.randint(99, size=rows)), "asked for first"),
    ("gradients", adapter(lambda m: m.encoder.add_module("idle", nn.Linear(2, 2))), "idle.weight"),
    ("recomputes", encoder(lambda m, x: (x * random.SystemRandom().random()).sin()), "run twice"),
    ("recomputes", encoder(counted_by_the_class), "after three passes"),
    ("merges", part(lmloom.Adapter, apply=add_a_layer, merged=drop_the_layer), "would change"),
    ("switches-off", part(lmloom.Adapter, apply=add_a_layer, disabled=leave_on), "while disabled"),
    ("reopens", adapter(scale_by_the_first_weight), "of the log-probabilities"),
    ("guesses", drafter(lambda ids, hidden, count: ids[-3:]), "asked for 1 after 2 tokens"),
    ("guesses", drafter(lambda ids, hidden, count: [ids[-1] + 99]), "it drafts"),
    ("memory", drafter(lambda *_: [random.randrange(99)]), "a new one drafts"),
    ("harmless", drafter(lambda ids, hidden, count: hidden.mul_(2)[:0]), "the hidden state"),
    ("harmless", drafter(lambda *_: torch.randint(9, (1,))), "own generator"),
    ("upper-bound", part(MLE, upper_bound=True, measure=measure_half), "which no upper bound can"),
    ("documented", Undocumented(), "no docstring"),
    ("options", Doubling(), "gain = 2.0 comes back as 4.0"),
    ("ids", part(Byte, tokenize=lambda _, text: list(map(ord, text))), "'日本' gives 26085"),
    ("ids", part(Byte, tokenize=lambda _, text: [256] * len(text)), "'a' gives 256"),
    ("deterministic", part(Byte, tokenize=lambda *_: [random.randrange(99)] * 2), "gives"),
    ("deterministic", part(Byte, tokenize_many=lambda _, all: [[1]] * len(all)), "in a batch"),
    ("reloads", Forgetful(), r"'a' gives \[98\], but once reloaded it has \[97\]"),
    ("round-trip", part(Byte, tokenize=lambda _, t: t.lower().encode()), "b'A' comes back as b'a'"),
    ("device", encoder(lambda m, x: x + torch.ones(8)), r"add gets a tensor of shape \[8\]"),
    ("device", encoder(stray_without_autocast), r"add gets a tensor of shape \[8\]"),
    ("precision", encoder(in_float32), "(?s)same scalar type.*test_laws.py"),
    ("resumes", encoder(lambda m, x: x * (1 + m.calls * m.training)), "when resumed from step 2"),
    ("shapes", encoder(lambda m, x: x.transpose(0, 1)), r"\[16, 3, 8\], not \[3, 16, 8\]"),
    ("shapes", encoder(lambda m, x: x, state=lambda y: y[None, :, -1]), "the state has"),
    ("causal", encoder(lambda m, x: x - x.mean(1, keepdim=True)), "in evaluation"),
    ("causal", encoder(lambda m, x: x + m.training * x.flip(1)), "in training"),
    ("deterministic", encoder(lambda m, x: F.dropout(x)), "a second pass"),
    ("rows", encoder(lambda m, x: x - x.mean(0)), "row 0 in a batch of 3"),
    ("padding", encoder(lambda m, x: x + x.flip(1), direction="bidirectional"), "5 tokens padded"),
    ("stepping", encoder(lambda m, x: x.cumsum(1), state=lambda y: y[:, -1]), "state of 5 tokens"),
    ("stepping", encoder(lambda m, x: x, recurrent=True), "returns no state"),
    (
        "prefix",
        part(lmloom.Encoder, width=8, build=lambda _, b: Applying(8, past_the_prefix)),
        "of 4",
    ),
    ("bound", encoder(lambda m, x: x.tanh(), bound=lambda *_: 1.0), "the bound is 1"),
    ("bound", part(Softmax, log_odds_bound=lambda _, gaps: gaps / 2), "against the lowest"),
    ("bound", part(lmloom.get("regularizer", "layer-norm"), bound=lambda *_: 1.0), "bound is 1"),
    ("gradients", encoder(lambda m, x: x.round()), "gets no gradient"),
    ("simplex", projection(lambda z: z.softmax(-1)), "which sum to"),
    ("simplex", projection(lambda z: (z.exp() / z.exp().sum(-1, True)).log()), "sum to nan"),
    ("rows", projection(lambda z: (z / z.std()).log_softmax(-1)), "log_probs of 4 rows"),
    ("shapes", projection(lambda z: z.log_softmax(1)), r"logits of \[2, 3, 129\]"),
    ("finite-gradients", projection(rooted), r"at logits \[0, 0,.*nan"),
    ("gradcheck", projection(lambda z: z - z.logsumexp(-1, True).detach()), "beside its slope"),
    ("chunks", part(Softmax, build=lambda _, b: Applying(b.width, centre_the_rows)), "in chunks"),
    ("sums", objective(lambda total, terms: (total / terms, terms)), "the batch's total"),
    ("sums", objective(lambda total, terms: (total, 1)), r"\[1, 1, 1, 1, 1\] terms, the batch 1"),
    ("empty", objective(lambda total, terms: (total / terms * terms, terms)), "its loss is nan"),
    ("padding", part(MLE, loss=two_ahead), "with other ids in the padding"),
    ("gradients", part(MLE, build=lambda _, b: nn.Linear(2, 2)), "objective.weight gets no"),
    ("penalties", encoder(penalising_all), "its penalties, with other ids"),
    ("learns", objective(lambda total, terms: (-total, terms)), "it went from 4.86 to"),
    ("held-out", part(MLE, measure=measure_with_a_penalty), "beside its cross-entropy"),
    ("causal", regularizer(lambda m, x: x - m.training * x.mean((0, 1))), "in training"),
    ("deterministic", regularizer(lambda m, x: x + torch.randn_like(x)), "a second pass"),
    ("rows", regularizer(lambda m, x: x / x.norm(dim=0)), "in a batch of 3"),
    ("padding", regularizer(lambda m, x: x / x.shape[1]), "padded"),
    ("held-out", part(lmloom.Regularizer, perturb=shrink_in_place), "with no update"),
    ("descends", optimizer(lambda weights: sgd(weights, maximize=True)), "it went from"),
    ("covers", optimizer(lambda weights: [sgd(weights), sgd(weights[:1])]), "once, not 2 times"),
    ("covers", optimizer(lambda weights: sgd(weights[1:])), "once, not 0 times"),
    ("covers", optimizer(lambda weights: sgd(weights, lr=0)), "is the same after 3 steps"),
    ("resumes", optimizer(lambda ws: Unsaved([w.parameter for w in ws])), "when resumed"),
]


def outcome(subject, law):
    return next(case for case in cases(subject) if case.law.name == law).run()


@pytest.mark.parametrize(
    ("law", "wrong", "words"), WRONG, ids=[f"{part.kind}-{law}" for law, part, _ in WRONG]
)
def test_a_law_catches_a_wrong_part(law, wrong, words):
    found = outcome(wrong, law)
    assert found.state == "failed"
    assert re.search(words, found.detail), found.detail
    assert all(text in str(found) for text in (law, found.statement, found.look_at))


def test_every_law_has_a_wrong_part():
    def law_of(kind, name):
        return next(law for law in BENCHES[kind].laws() if law.name == name)

    every = {law for bench in BENCHES.values() for law in bench.laws()}
    assert {law_of(wrong.kind, name) for name, wrong, _ in WRONG} == every


def inside(base, forward, **members):
    return part(base, build=lambda _, b, host: Applying(b.width, forward), **members)


def counted_from_zero(self, q, k, v, x, layout):
    return q, k, v + torch.arange(v.shape[1], device=v.device)[:, None, None]


def one_row_each(self, b, h, q_idx, kv_idx):
    return torch.arange(16.0, device=b.device)[q_idx - kv_idx]


WRONG_INSIDE = [
    ("causal", inside(Norm, lambda m, x: m.linear(x - x.mean(-2, keepdim=True)))),
    ("bound", inside(Norm, lambda m, x: m.linear(x), bound=lambda *_: 4.0)),
    ("causal", part(AttentionMod, score_mod=lambda _, s, *where: s / s.std(-1, keepdim=True))),
    ("causal", part(AttentionMod, qkv_mod=lambda _, q, k, v, *rest: (q, k, v.roll(-1, 1)))),
    ("causal", part(AttentionMod, softmax=lambda _, scores: scores.softmax(-2))),
    ("stepping", part(AttentionMod, output_mod=lambda _, heads, *rest: heads.cumsum(1))),
    ("stepping", part(Positions, qkv_mod=counted_from_zero)),
    ("lengths", part(Positions, score_bias=one_row_each)),
    ("causal", inside(Residual, lambda m, x, layers, _: m.linear(layers[0](x.flip(1))))),
    ("gradients", inside(Residual, lambda m, x, layers, _: m.linear(x))),
]


@pytest.mark.parametrize(
    ("law", "wrong"), WRONG_INSIDE, ids=[f"{part.kind}-{law}" for law, part in WRONG_INSIDE]
)
def test_a_part_inside_the_transformer_answers_to_its_laws(law, wrong):
    found = outcome(wrong, law)
    assert found.state == "failed"
    assert law == "lengths" or "it raises" not in found.detail


def taylor(z):
    terms = 1 + z + z * z / 2
    return terms.log() - terms.sum(-1, keepdim=True).log()


@pytest.mark.parametrize(
    "valid",
    [
        projection(taylor),  # not shift-invariant
        part(Byte, lossless=False, tokenize=lambda _, text: text.lower().encode("ascii", "ignore")),
        encoder(lambda m, x: x.cumsum(1).tanh(), bound=lambda *_: math.sqrt(8)),  # with no state
        encoder(lambda m, x: x + torch.arange(8).to(x.device) + torch.tensor(1.0)),
    ],
)
def test_an_unusual_part_that_is_right_passes(valid):
    assert {found.state for found in lmloom.testing.law_outcomes(valid)} == {"passed"}


def test_check_laws_raises_and_says_one_fault_once():
    lmloom.testing.check_laws(projection(taylor))
    with pytest.raises(AssertionError, match="Wrong does not implement build") as raised:
        lmloom.testing.check_laws(part(lmloom.Part, kind="feed_forward"))
    assert str(raised.value).count("breaks the law") <= 2
    with pytest.raises(AssertionError, match='Did you mean "feed_forward"'):
        lmloom.testing.check_laws(part(lmloom.Part, kind="feedforward"))


def test_an_exemption_needs_a_law_and_a_reason():
    def exempt(**exemptions):
        return encoder(lambda m, x: x.round(), law_exemptions=lambda _: exemptions)

    found = outcome(exempt(gradients="A reservoir is never trained."), "gradients")
    assert (found.state, found.detail) == ("exempt", "A reservoir is never trained.")
    assert "gives no reason" in outcome(exempt(gradients=" "), "loads").detail
    assert 'Did you mean "gradients"' in outcome(exempt(gradient="Why."), "loads").detail


@attrs.frozen
class Peeking(lmloom.Part):
    """A feed-forward that is right by default."""

    kind = "feed_forward"
    look: Literal["here", "ahead"] = "here"

    def build(self, blueprint):
        shift = -(self.look == "ahead")
        return Applying(blueprint.width, lambda m, x, layout: m.linear(x).roll(shift, 1))


def test_each_choice_is_tried_and_a_new_kind_answers_to_its_hosts_laws():
    causal = [case.run() for case in cases(Peeking) if case.law.name == "causal"]
    failed = [found.part for found in causal if found.state == "failed"]
    assert failed == ["feed_forward Peeking in transformer look=ahead"]
    assert len(causal) > 2


def test_a_part_says_which_options_and_surroundings_it_needs():
    @attrs.frozen(kw_only=True)
    class Needy(Softmax):
        """It has no default, and wants a tied model."""

        gain: float

        def conflicts(self, spec):
            return [] if spec.model.tie else ["needs model.tie"]

    class Provided(Needy):
        """It says so."""

        @classmethod
        def law_examples(cls):
            return [cls(gain=2.0)]

        def law_spec(self):
            return {"model": {"tie": True}}

    assert "law_examples" in str(outcome(Needy, "loads"))
    assert "needs model.tie" in outcome(Needy(gain=2.0), "chunks").detail
    assert outcome(Provided, "chunks").state == "passed"


def test_a_part_that_changes_its_weights_in_a_pass_is_still_causal():
    def drifting(module, x):
        module.linear.bias.data += module.training
        return x

    assert outcome(encoder(drifting), "causal").state == "passed"


def test_laws_that_share_a_model_each_get_it_unused():
    def first_pass_differs(module, x):
        module.reads = getattr(module, "reads", 0) + 1
        return x + (module.reads == 1)

    found = {case.law.name: case for case in cases(encoder(first_pass_differs))}
    assert [found[law].run().state for law in ("rows", "deterministic")] == ["failed", "failed"]


def test_a_stand_in_takes_those_implied_options_that_it_has():
    implies = {"encoder": {"width": 24, "layers": 3}, "projection": "sparsemax"}
    spec = cases(part(MLE, implies=implies))[0].bench.model().spec
    assert (spec.encoder.width, lmloom.as_table(spec.projection)["type"]) == (24, "sparsemax")


RIVALS = """
import lmloom

@lmloom.hookimpl
def lmloom_register(registry):
    registry.add("head", "tokens", "absent:Head", default=True)
    registry.add("embedding", "learned", "absent:Embedding", default=True)
"""


def test_the_laws_use_no_preferred_neighbour():
    Path("rivals.py").write_text(RIVALS)
    names = ["head.tokens", "head.default", "embedding.learned", "embedding.default"]
    preferences = "".join(f'"{name}" = "rivals"\n' for name in names)
    Path("registry.toml").write_text(
        f'[plugins.rivals]\nmodule = "rivals.py"\n[prefer]\n{preferences}'
    )
    lmloom.testing.check_laws(projection(taylor))


def test_without_the_plugin_the_core_says_what_to_install():
    Path("registry.toml").write_text("[plugins.devkit]\nenabled = false")
    with pytest.raises(lmloom.LmloomError, match="lmloom-devkit"):
        lmloom.testing.check_laws(Softmax)
    with pytest.raises(lmloom.LmloomError, match="lmloom-devkit"):
        lmloom.new_plugin("new", kind="encoder", name="mine")


def test_a_regularizer_is_also_tried_with_prompts_that_are_read_both_ways():
    bench = cases(regularizer(lambda m, x: x))[0].bench
    assert bench.model(**bench.with_prompts()).spec.encoder.direction == "prefix"
