"""Figures that could mislead without a word."""

import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch

import lmloom
from lmloom_scoring import fill
from support import (
    DROPOUT,
    MASKED,
    assert_same_weights,
    gradients,
    random_ids,
    scrambled,
    sentences,
    tiny,
    train,
)
from tasks import from_model, task

PREFIX = {"direction": "prefix"}


def batch_norm(*sites):
    return {"type": "batch-norm", "sites": sites}


@pytest.mark.parametrize(
    "norms",
    [
        [batch_norm("embedding", "hidden")],
        [batch_norm("hidden")],
        [batch_norm("embedding"), batch_norm("output")],
    ],
)
def test_batch_statistics_on_both_sides_of_a_prompt_are_refused(norms):
    with pytest.raises(lmloom.SpecError, match="own future"):
        lmloom.check(task("pairs", regularizer=norms))


@pytest.mark.parametrize(("site", "layers"), [("embedding", 2), ("output", 2), ("hidden", 1)])
def test_on_one_side_they_leak_nothing(site, layers):
    spec = tiny(encoder=PREFIX | {"layers": layers}, regularizer=[batch_norm(site)])
    model, ids = scrambled(spec | {"data": None}).train(), random_ids(2, 8)
    changed, layout = ids.clone(), lmloom.Layout(prefix=torch.tensor([1, 5]))
    changed[0, 3:] = 0
    before, after = (model.advance(each, None, layout)[0][0, :3] for each in (ids, changed))
    torch.testing.assert_close(before, after)


def test_a_run_opens_though_its_spec_is_refused_by_now(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lmloom.get("regularizer", "batch-norm"), "conflicts", lambda *_: ())
        model = train(task("pairs", regularizer=[batch_norm("hidden")], train={"steps": 1}), "run")
    assert lmloom.load("run", device="cpu").score("one") == model.score("one")


def test_a_pseudo_log_likelihood_sees_the_eos_and_does_not_score_it():
    model = scrambled(tiny(**MASKED))
    ids, expected = [256, *b"owl", 256], []
    for place in (1, 2, 3):
        masked = torch.tensor([[*ids[:place], model.tokenizer.mask, *ids[place + 1 :]]])
        expected.append(model.log_probs(model.advance(masked)[0][0])[place, ids[place]].item())
    score = model.score("owl")
    assert (score.tokens, score.ids) == (3, (*b"owl",))
    assert score.log_probs == pytest.approx(expected, abs=1e-5)
    figures = model.evaluate({"text": "owl"}, pseudo_perplexity=True)
    assert figures["pseudo_perplexity"] == pytest.approx(math.exp(-sum(expected) / 3), rel=1e-4)


@pytest.mark.slow
def test_distilbert_has_the_published_pseudo_log_likelihood():
    from hub import public_model

    score = public_model("distilbert/distilbert-base-uncased").score(
        "the keys to the cabinet are on the table"
    )
    assert score.log_prob == pytest.approx(-19.63, abs=0.01)


@pytest.mark.parametrize("tables", [{}, MASKED])
def test_a_candidate_outside_the_vocabulary_is_named(tables):
    model = scrambled(tiny(tokenizer="word", **tables))
    with pytest.raises(lmloom.LmloomError, match='"zebra" is not in the vocabulary'):
        fill(model, "the [MASK] barks", ["dog", "zebra"])
    assert len(fill(model, "the [MASK] barks", ["dog", "<unk>"])) == 2
    assert model.score("the zebra barks at zebras").unknown_tokens == 3


def test_a_space_on_either_side_of_a_context_gives_the_tokens_of_running_text():
    model = scrambled(tiny(tokenizer={"type": "bpe", "vocab_size": 270}))
    whole, rest = model.score("the dog"), model.score("dog", given="the ")
    assert model.tokenizer.decode(rest.ids[:-1]) == " dog"
    assert rest.log_probs == pytest.approx(whole.log_probs[-rest.tokens :])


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


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_training_ignores_the_mode_that_torch_was_left_in(mode):
    expected = train(tiny())
    with mode():
        found = train(tiny())
    assert_same_weights(found, expected)
    assert found.summary == expected.summary


def test_threads_with_one_seed_get_the_same_weights():
    spec, over = tiny(regularizer=DROPOUT, train={"steps": 12}), threading.Event()
    alone = train(spec, "run").state_dict()

    def meddle():
        while not over.wait(0.01):
            lmloom.load("run"), lmloom.build(spec | {"seed": 5})

    with ThreadPoolExecutor(3) as pool:
        meddling = pool.submit(meddle)
        try:
            models = list(pool.map(train, [spec] * 2))
        finally:
            over.set()
        meddling.result()
    for model in models:
        torch.testing.assert_close(model.state_dict(), alone, rtol=0, atol=0)


def length(prompts, answers):
    return [len(each) for each in answers]


@pytest.mark.filterwarnings("ignore:.*start afresh")
@pytest.mark.parametrize("more", [{}, {"init": "normal"}])
@pytest.mark.parametrize(
    ("objective", "figure"),
    [("dpo", "margin"), ({"type": "ppo", "reward": length, "max_tokens": 3}, "kl")],
)
def test_new_weights_start_as_they_do_in_the_reference(objective, figure, more):
    scrambled(tiny(model={"bias": False})).save("base")
    spec = from_model("base", "preferences", {"bias": True} | more, objective=objective)
    model = train(spec | {"head": {"transform": "tanh"}}, overrides={"train.steps": 1})
    assert model.history[0][figure] == pytest.approx(0, abs=1e-4)


def test_tokens_count_what_the_objective_prepared():
    class Twice(lmloom.get("objective", "mle")):
        def prepare(self, model, batch, done):
            return [batch, attrs.evolve(batch, scored=batch.real_mask.cumsum(1) <= 3)]

    assert train(tiny(objective=Twice())).history[-1]["tokens"] == 6 * 4 * (16 + 3)


@pytest.fixture
def slow(monkeypatch):
    """An objective by whose clock a step takes 4 seconds, and a validation far longer."""
    now = [0.0]
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, lambda: now[0])

    class Slow(lmloom.get("objective", "mle")):
        def loss(self, model, batch):
            now[0] += 4
            return super().loss(model, batch)

        def figures(self, totals):
            now[0] += 1000
            return super().figures(totals)

    return Slow()


def test_the_speed_leaves_out_validation(slow, capsys):
    lmloom.train(tiny(objective=slow))
    assert set(re.findall(r"(\d+) tokens/s", capsys.readouterr().err)) == {"16"}


def test_a_log_gets_a_line_every_half_minute(slow, capsys):
    lmloom.train(tiny(sentences(50), objective=slow, train={"steps": 20, "eval_every": 20}))
    lines = re.findall(r"training (\d+) of 20  (\S+) left", capsys.readouterr().err)
    assert lines == [("8", "0:00:48"), ("16", "0:00:16")]
