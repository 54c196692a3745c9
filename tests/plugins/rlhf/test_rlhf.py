"""Reward models, DPO and PPO."""

import collections
import itertools
import json
import math
import shutil

import attrs
import pytest
import torch

import lmloom
from lmloom import Example, LmloomError
from lmloom_rlhf.reinforcement import generalised_advantages
from support import (
    DROPOUT,
    LETTERS,
    assert_resumes_exactly,
    assert_same_weights,
    next_log_probs,
    scrambled,
    slow,
    tiny,
    train,
)
from tasks import from_model, task

# Every answer of up to two tokens. The longest are cut before their EOS in PPO.
ANSWERS = ["", "a", "b", "aa", "ab", "ba", "bb"]
REWARDS = dict(zip(ANSWERS, [0.0, 1.0, -0.5, 0.3, 1.2, -1.0, 0.6], strict=True))
LSTM = {"type": "lstm", "width": 32}


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    text = "".join(f"p{answer}\n" * (2 + n % 3) for n, answer in enumerate(ANSWERS))
    data = {"documents": "line", "stream": False, "validation": 0}
    spec = tiny(text, data=data, tokenizer=LETTERS, regularizer=DROPOUT)
    folder = tmp_path_factory.mktemp("base")
    train(spec, folder, overrides={"train.steps": 150, "train.batch_size": 21})
    return folder


@pytest.fixture
def base(base_folder):
    return lmloom.load(shutil.copytree(base_folder, "base"))


def adjusting(objective, data, steps, lr=0.003, batch_size=64, **tables):
    return {
        "model": {"from": "base"},
        "data": {"validation": 0} | data,
        "objective": objective,
        "optimizer": {"type": "adam", "lr": lr},
        "schedule": {"type": "linear", "decay": 0.9},
        "train": {"steps": steps, "batch_size": batch_size, "device": "cpu"},
    } | tables


def ppo(steps, batch_size=64, **options):
    objective = {"type": "ppo", "reward": lambda _, all: [REWARDS.get(a, 0) for a in all]}
    prompts = {"train": {"text": "p\n" * 8}}
    return adjusting(objective | {"max_tokens": 2} | options, prompts, steps, batch_size=batch_size)


def preferences(rows):
    lines = (json.dumps(dict(zip(("prompt", "chosen", "rejected"), r, strict=True))) for r in rows)
    return {"type": "preferences", "train": {"text": "\n".join(lines)}}


def log_probs(model, answers, limit=math.inf):
    scores = [model.score(each, given="p", eos=len(each) < limit) for each in answers]
    return torch.tensor([each.log_prob for each in scores])


def divergence(log_p, start, answers, beta):
    optimum = (start + torch.tensor([REWARDS.get(a, 0) for a in answers]) / beta).log_softmax(0)
    return (log_p.exp() * (log_p - optimum)).sum().item()


@pytest.mark.parametrize("beta", [0.5, 2.0])
@pytest.mark.slow
def test_ppo_reaches_the_exact_optimum(base, beta):
    answers = ["".join(each) for n in range(3) for each in itertools.product("abp", repeat=n)]
    start, end = (log_probs(m, answers, 2) for m in (base, train(ppo(120, beta=beta))))
    assert end.exp().sum() == pytest.approx(1, abs=1e-4)
    assert divergence(end, start, answers, beta) < 0.02 < divergence(start, start, answers, beta)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.5, 2.0])
def test_dpo_reaches_the_exact_optimum(base, beta):
    """The model can also write answers that no pair has, so both are taken over those listed."""
    rows = [
        ("p", a, b)
        for a, b in itertools.permutations(ANSWERS, 2)
        for _ in range(round(40 / (1 + math.exp(REWARDS[b] - REWARDS[a]))))
    ]
    model = train(adjusting({"type": "dpo", "beta": beta}, preferences(rows), 120, batch_size=420))
    start, end = (log_probs(m, ANSWERS).log_softmax(0) for m in (base, model))
    assert divergence(end, start, ANSWERS, beta) < 0.02 < divergence(start, start, ANSWERS, beta)


def test_the_first_step_has_no_kl_in_spite_of_dropout(base):
    first = train(ppo(1, epochs=1)).history[0]
    assert (first["kl"], first["ratio"]) == pytest.approx((0, 1), abs=1e-5)
    assert {"reward", "entropy", "length", "ended"} < first.keys()
    first = train(adjusting("dpo", preferences([("p", "a", "b")]), 1)).history[0]
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)


def test_the_dpo_loss_by_hand(base):
    data = preferences([("p", "ab", "b")])
    model = train(adjusting({"type": "dpo", "beta": 0.3}, data, 3, lr=0.01))
    chosen, rejected = log_probs(model, ["ab", "b"]) - log_probs(base, ["ab", "b"])
    expected = math.log1p(math.exp(-0.3 * (chosen - rejected)))
    loss = model.train()(model.batch([Example("p", ("ab", "b"))]))
    assert (loss.total.item(), loss.terms) == pytest.approx((expected, 1), rel=1e-4)
    assert model.evaluate(data["train"])["loss"] == pytest.approx(expected, rel=1e-4)


def test_the_reward_loss_and_figures_by_hand(encoder):
    rows = [("p", "long", "no"), ("q", "a", "bcd"), ("r", "ab", "cd"), ("s", "abc", "d")]
    data = preferences(rows) | {"validation": 0}
    model = scrambled(tiny(data=data, encoder=encoder, objective="reward", model={"bias": False}))
    margins = [
        model.predict((p, a))["reward"] - model.predict(f"{p}\t{b}")["reward"] for p, a, b in rows
    ]
    total = sum(math.log1p(math.exp(-margin)) for margin in margins)
    assert model(
        model.batch([Example(p, rest) for p, *rest in rows])
    ).total.item() == pytest.approx(total)
    figures, right = model.evaluate(data["train"]), sum(margin > 0 for margin in margins) / 4
    assert (figures["accuracy"], figures["longer_accuracy"]) == (right, 2.5 / 4)
    assert figures["standard_error"] == pytest.approx(math.sqrt(right * (1 - right) / 4))


def test_the_ppo_loss_by_hand(base):
    model = lmloom.build(ppo(1, value_weight=0.5))
    batch = model.batch([Example("p", "ab")])
    now = torch.tensor([0, *base.score("ab", given="p").log_probs])
    ratios, gains = torch.tensor([1, 1.5, 0.5, 1.5]), torch.tensor([[9.0, 2, 1, -1]])
    extras = {"old": (now - ratios.log())[None], "advantages": gains, "returns": gains}
    # min(3, 2.4) + min(0.5, 0.8) + min(-1.5, -1.2), and a value head that starts at 0
    expected = 0.5 * (4 + 1 + 1) - (2.4 + 0.5 - 1.5)
    loss = model.spec.objective.loss(model, attrs.evolve(batch, extras=extras))
    assert loss.total.item() == pytest.approx(expected, rel=1e-4)


def test_advantages_by_hand():
    rewards, values = torch.tensor([[0.1, 1.0, 0]]), torch.tensor([[0.5, 0.25, 0]])
    assert generalised_advantages(rewards, values, 0.5)[0].tolist() == pytest.approx(
        [-0.15 + 0.375, 0.75, 0]
    )


@pytest.mark.parametrize("end_prompt", [False, True])
def test_both_answers_get_the_same_prompt_and_every_byte_is_scored(end_prompt):
    model = lmloom.build(tiny(model={"end_prompt": end_prompt}))
    batch, start = model.batch([Example("a ", ("bc", "d"))]), [256, *b"a ", *[256] * end_prompt]
    assert batch.ids[batch.real].tolist() == [*start, *b"bc", *start, *b"d"]
    assert batch.pick(batch.targets).tolist() == [*b"bc", 256, *b"d", 256]


@pytest.mark.slow
@pytest.mark.parametrize("judge", ["reward model", "classifier", "part"])
def test_ppo_takes_a_reward_of_any_kind_and_a_recurrent_policy(judge, cli):
    lines = "".join(f"a {mood} film\n" for mood in ("fine", "dull", "poor", "great"))
    data = {"documents": "line", "stream": False, "validation": 0}
    optimizer = {"type": "adam", "lr": 0.03}
    train(tiny(lines, data=data, encoder=LSTM, optimizer=optimizer, train={"steps": 200}), "base")
    objective = {"type": "ppo", "reward": "judge", "max_tokens": 12}
    if judge == "part":
        function = lmloom.get("reward", "function")
        objective["reward"] = function(function=lambda _, all: ["fine" in a for a in all])
    elif judge == "classifier":
        objective["label"] = "GOOD"
        train(task("table"), "judge")
    else:
        train(task("preferences", objective="reward", model={"bias": False}), "judge")
        good, bad = cli("predict", "judge", "a\t fine film", "a\t dull film", "--json")
        assert good["reward"] > bad["reward"]
    prompts = {"train": {"text": "a\n" * 32}, "validation": {"text": "a\n" * 40}}
    model = train(adjusting(objective, prompts, 25, lr=0.01, batch_size=32), "run")
    figures = model.summary["validation"]
    assert figures == model.evaluate(prompts["validation"])
    assert figures["prompts"] == 40
    assert figures["samples"][0]["prompt"] == "a"
    answers = lmloom.load("run").generate(["a"] * 100, seed=0)
    assert sum(each.text in (" fine film", " great film") for each in answers) > 80


@pytest.mark.parametrize("objective", ["ppo", "dpo"])
def test_a_resumed_run_equals_the_unbroken_one(base, objective):
    data = preferences([("p", "a", "b"), ("p", "ab", "b"), ("p", "bb", "ba")])
    spec = (
        ppo(6, 8, minibatches=2) if objective == "ppo" else adjusting("dpo", data, 6, batch_size=2)
    )
    assert_resumes_exactly(spec)


def test_a_reward_of_nan_stops_the_run_and_spares_its_checkpoint(base):
    calls = itertools.count()

    def reward(prompts, answers):
        return [math.nan if next(calls) > 20 else len(answer) for answer in answers]

    with pytest.raises(LmloomError, match="the reward is nan for the answer"):
        train(ppo(10, 8, reward=reward), "run")
    assert all(each.isfinite().all() for each in lmloom.load("run").parameters())
    with pytest.raises(LmloomError, match="the Python function reward"):
        lmloom.load("run").evaluate({"text": "p"})


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("dpo", {"projection": "sparsemax"}, "probability 0"),
        ("ppo", {"projection": "entmax"}, "probability 0"),
        ("dpo", {"regularizer": ["label-smoothing"]}, "acts on the loss of a token"),
        ("dpo", {"objective": "mle"}, "1 answer to each context"),
        ("dpo", {"model.from": None}, "model.from"),
        ("ppo", {"objective": "dpo"}, "2 answers to each context"),
        ("ppo", {"data.stream": True}, "separate prompts"),
        ("ppo", {"objective.max_tokens": 16}, "no room for a prompt"),
        ("ppo", {"objective.reward": "base"}, "expected a reward model, or a classifier"),
        ("ppo", {"objective.reward": 5}, "reward is a model"),
    ],
)
def test_what_cannot_work_is_refused_beforehand(base, objective, changes, message):
    data = preferences([("p", "a", "b")])
    with pytest.raises(LmloomError, match=message):
        lmloom.check(ppo(1) if objective == "ppo" else adjusting("dpo", data, 1), overrides=changes)


def test_recomputing_keeps_dropout_off(base):
    spec = adjusting("dpo", preferences([("p", "a", "b")] * 2), steps=3)
    again = train(spec, overrides={"train.recompute": True})
    assert_same_weights(again, train(spec))


def test_a_prompts_last_space_merges_with_neither_answer():
    model = lmloom.build(tiny(tokenizer={"type": "bpe", "vocab_size": 285}))
    tokenizer, answers = model.tokenizer, ("dog barks", "zebu")
    prompt = tokenizer.encode("the ")
    assert tokenizer.encode("the dog")[: len(prompt)] != prompt
    batch, starts = model.batch([Example("the ", answers)]), []
    for row, answer in enumerate(answers):
        ids = batch.ids[row, batch.real[row]].tolist()
        *scored, last = batch.targets[row, batch.scored[row]].tolist()
        assert (ids[0], last) == (tokenizer.bos, tokenizer.eos)
        assert tokenizer.eos not in ids[1:] + scored
        assert tokenizer.decode(ids[1:]) == f"the {answer}"
        assert tokenizer.decode(scored).endswith(answer)
        starts.append(ids[: len(ids) - len(scored)])
    assert starts[0] == starts[1]


@pytest.mark.parametrize("regularizer", [DROPOUT, ["weight-drop"], ["batch-norm"]], ids=str)
def test_ppo_draws_from_the_whole_distribution_that_it_scores_with(regularizer):
    wide = {"feed_forward": {"expansion": 4}}
    base = scrambled(tiny("pabc" * 9, tokenizer=LETTERS, regularizer=regularizer, encoder=wide))
    base.save("base")
    drawn = []

    def reward(prompts, answers):
        drawn.extend(answers)
        return [0.0] * len(answers)

    spec = {
        "model": {"from": "base"},
        "regularizer": regularizer,
        "data": {"train": {"text": "p\n" * 400}, "validation": 0},
        "objective": {"type": "ppo", "reward": reward, "max_tokens": 1, "epochs": 1},
        "train": {"steps": 1, "batch_size": 400, "device": "cpu"},
    }
    first, tokenizer = train(spec).history[0], base.tokenizer
    assert (first["kl"], first["ratio"]) == pytest.approx((0, 1), abs=1e-5)
    expected = next_log_probs(base, [tokenizer.bos, *tokenizer.encode("p")]).exp()
    assert 0.3 < expected.max() < 0.85  # Neither uniform nor greedy draws would pass.
    counts = collections.Counter(drawn)
    shares = [counts[tokenizer.decode([symbol])] / len(drawn) for symbol in range(tokenizer.size)]
    assert shares == pytest.approx(expected.tolist(), abs=0.07)


def length(prompts, answers):
    return [len(each) for each in answers]


@pytest.mark.filterwarnings("ignore:.*start afresh")
@pytest.mark.parametrize("more", [slow({}), {"init": "normal"}])
@pytest.mark.parametrize(
    ("objective", "figure"),
    [("dpo", "margin"), ({"type": "ppo", "reward": length, "max_tokens": 3}, "kl")],
)
def test_new_weights_start_as_they_do_in_the_reference(objective, figure, more):
    scrambled(tiny(model={"bias": False})).save("base")
    spec = from_model("base", "preferences", {"bias": True} | more, objective=objective)
    model = train(spec | {"head": {"transform": "tanh"}}, overrides={"train.steps": 1})
    assert model.history[0][figure] == pytest.approx(0, abs=1e-4)
