"""GRPO, and preferences and rewards over conversations."""

import math

import pytest
import torch

import lmloom
from chats import OTHER_END, SOUNDS, said, save_chat_model, sounds, tuning
from lmloom_rlhf.policy import log_probs_at, sample
from lmloom_rlhf.reinforcement import group_advantages
from lmloom_rlhf.rewards import Correct
from support import tiny, train, write_records


def test_advantages_by_hand():
    found = group_advantages(torch.tensor([[1.0, 0, 0, 0], [0.1, 0.1, 0.1, 0.1]]))
    assert found.flatten().tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5, 0, 0, 0, 0], abs=1e-3)


def test_the_sampler_and_the_trainer_use_the_same_temperature():
    model = lmloom.build(tiny())
    model.head.bias.data.fill_(-100)[[97, 98]] = torch.tensor([0, math.log(3)])
    rollouts = sample(model, [[97]] * 2000, 1, torch.Generator().manual_seed(0), temperature=0.5)
    assert rollouts.answers.count("b") == pytest.approx(1800, abs=45)
    wanted = torch.tensor([0.9 if each == "b" else 0.1 for each in rollouts.answers])
    torch.testing.assert_close(rollouts.batch.pick(rollouts.log_probs).exp(), wanted)
    torch.testing.assert_close(log_probs_at(model, rollouts.batch, 0.5).exp(), wanted)


@pytest.mark.parametrize("beta", [0, 0.02])
@pytest.mark.slow
def test_it_learns_a_checkable_answer_from_a_field_of_the_record(beta):
    rights = {"a": "x", "b": "y"}
    guesses = [{"prompt": q, "completion": a} for q in rights for a in 2 * rights[q] + "zzz"] * 8
    data = {"type": "chat", "train": write_records("guesses.jsonl", guesses), "validation": 0}
    train(
        tiny(
            data=data,
            model={"context": 32},
            encoder={"width": 32},
            train={"steps": 80, "batch_size": 20},
        ),
        "base",
    )
    write_records("chats.jsonl", [{"prompt": q, "right": a} for q, a in rights.items()] * 5)
    reward = {"type": "correct", "field": "right", "match": "text"}
    objective = {
        "type": "grpo",
        "reward": reward,
        "max_tokens": 3,
        "temperature": 0.8,
        "beta": beta,
    }
    lora = [{"type": "lora"}] * bool(beta)
    optimizer = {"type": "adamw", "lr": 0.003}
    model = train(
        tuning("base", objective=objective, adapter=lora, optimizer=optimizer, train={"steps": 30}),
        "run",
    )
    rows = [row for row in model.history if "reward" in row]
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.2
    assert rows[0]["ratio"] == pytest.approx(1, abs=1e-4)
    assert (rows[0]["kl"], rows[-1]["kl"] > 0.1) == (pytest.approx(0, abs=1e-4), bool(beta))
    assert lmloom.load("run").evaluate()["reward"] == 1


@pytest.mark.parametrize("objective", ["grpo", "ppo"])
def test_a_run_that_writes_its_own_answers_has_a_count_of_flops(objective):
    sounds(), save_chat_model(OTHER_END)
    table = {"type": objective, "reward": lambda prompts, answers: map(len, answers)}
    summary = train(tuning(objective=table | {"max_tokens": 3}, train={"steps": 2})).summary
    assert summary["flops"] > 2 * summary["parameters"] * summary["tokens"]


@pytest.mark.parametrize("objective", ["grpo", "ppo"])
def test_a_reward_gets_the_fields_that_it_names_and_never_the_given_answer(objective):
    sounds(), save_chat_model(OTHER_END)
    seen = []

    def reward(prompts, answers, sound, messages):
        seen.extend(zip(prompts, sound, messages, strict=True))
        return map(len, answers)

    train(
        tuning(objective={"type": objective, "reward": reward, "max_tokens": 3}, train={"steps": 1})
    )
    assert len(seen) > 4
    assert all(SOUNDS[p[4:-1]] == sound and asked == said(p) for p, sound, asked in seen)
    with pytest.raises(
        lmloom.LmloomError, match='takes "colour", and the records have messages, sound'
    ):
        train(tuning(objective={"type": objective, "reward": lambda p, a, colour: [0] * len(a)}))


def test_the_last_number_is_the_answer():
    answers = ["2 and 1,200.0 cats.", "1200 or 3", "none", "-1200", "it is 5.1200"]
    assert Correct()([""] * 5, answers, answer=["So #### 1200"] * 5) == [1, 0, 0, 0, 0]
    with pytest.raises(lmloom.LmloomError, match='has no number in "answer"'):
        Correct()([""], ["1"], other=[1])


@pytest.mark.parametrize(
    ("right", "paid", "unpaid"),
    [
        (r"\frac{1}{2}", ["1/2", "It is 0.5.", r"so $\dfrac12$"], [r"\frac{3}{2}", "2", "1", ""]),
        ("1/2", [r"\frac{2}{4}", r"\boxed{.5}, not 7"], ["2", "3/2", "-1/2", "1/0"]),
        (2, ["1+1=2", "$2", "4/2", "2 cats"], ["1/2", r"\sqrt{2}", "1+1", "10^2", "2^{10}", "1e2"]),
        (1e-5, ["0.00001", "10^{-5}"], ["5", "0.000011"]),
        (r"2\sqrt{2}", [r"It is \sqrt{8}."], ["2", r"\sqrt{2}"]),
        ("1 1/2", ["1.5", "3/2"], ["1/2"]),
        ("It is 9 * 2 = $<<9*2=18>>18.\n#### 1,018", [r"\$1{,}018"], ["18"]),
        ("-3", ["\u22123", "x = -3"], ["3", "10-3"]),
        ("(1, 2)", ["The point is $(1,2)$."], ["2", "(3, 2)"]),
        ("y = x^2+1", [r"\boxed{1+x^2}"], ["1"]),
    ],
)
def test_a_number_is_read_whole(right, paid, unpaid):
    answers = [*paid, *unpaid]
    rewards = Correct()([""] * len(answers), answers, answer=[right] * len(answers))
    assert dict(zip(answers, rewards, strict=True)) == {a: a in paid for a in answers}


def test_check_vets_every_right_answer():
    save_chat_model()
    records = [{"prompt": f"the dog {i}?", "right": "yes" if i == 17 else i} for i in range(30)]
    write_records("chats.jsonl", records)
    spec = tuning(objective={"type": "grpo", "reward": {"type": "correct", "field": "right"}})
    with pytest.raises(lmloom.LmloomError, match=r"line 18: .* no number .*'yes'.*match = "):
        lmloom.check(spec)
    assert lmloom.check(spec, overrides={"objective.reward.match": "text"})


HISTORY = said("the cat?", "purrs", "the dog?")
GOOD, BAD = ([{"role": "assistant", "content": each}] for each in ("barks", "no"))
PAIRS = {
    "prompt": {"prompt": HISTORY, "chosen": GOOD, "rejected": BAD},
    "texts": {"prompt": HISTORY, "chosen": "barks", "rejected": "no"},
    "whole": {"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
    "both": {"prompt": "the dog?", "chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
}


@pytest.mark.parametrize("form", PAIRS)
def test_a_preference_scores_only_the_two_last_answers(form):
    save_chat_model()
    data = {"type": "preferences", "train": write_records("liked.jsonl", [PAIRS[form]] * 5)}
    model = lmloom.build(tuning(data=data))
    (example,) = model.examples()
    assert ([*example.messages], [*map(list, example.answers)]) == (HISTORY, [GOOD, BAD])
    batch = model.batch([example])
    wanted = [*model.tokenizer.encode("barks"), 2, *model.tokenizer.encode("no"), 2]
    assert batch.pick(batch.targets).tolist() == wanted


def test_a_reward_model_learns_from_conversations_and_judges_them():
    sounds(), save_chat_model()
    records = [
        {"prompt": f"the {a}?", "chosen": b, "rejected": "no"} for a, b in SOUNDS.items()
    ] * 5
    data = {"type": "preferences", "train": write_records("liked.jsonl", records), "chat": True}
    optimizer = {"type": "adamw", "lr": 0.01}
    train(tuning(data=data, objective="reward", optimizer=optimizer, train={"steps": 15}), "judge")
    judge = lmloom.load("judge")
    assert judge.evaluate()["accuracy"] == 1
    talk = lmloom.Conversation.of(said("the dog?"), [GOOD])
    assert judge.predict("the dog?\tbarks")["reward"] == pytest.approx(
        judge.label_logits([talk])[0].item()
    )
    model = train(
        tuning(objective={"type": "grpo", "reward": "judge", "max_tokens": 3}, train={"steps": 1})
    )
    samples = model.evaluate(write_records("one.jsonl", [{"prompt": "the dog?"}]))
    answer = samples["samples"][0]["answer"]
    assert samples["reward"] == pytest.approx(
        judge.predict(("the dog?", answer))["reward"], abs=1e-4
    )
