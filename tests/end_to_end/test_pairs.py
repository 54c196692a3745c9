"""Any part with any other: each pair of registered parts meets in some mix, with default options.

The cover comes from the registry, so a new part joins it unasked.
"""

import functools
import itertools
import math
import random

import attrs
import pytest

import lmloom
from support import sentences, train, unigram_loss
from tasks import task

KINDS = [
    "tokenizer",
    "encoder",
    "projection",
    "objective",
    "regularizer",
    "optimizer",
    "schedule",
    "decoder",
]


def share(answer):
    return sum(map(answer.count, "toh")) / max(len(answer), 1)


AXES = {kind: [{"type": part["name"]} for part in lmloom.list_parts(kind)] for kind in KINDS}
AXES["tokenizer"].remove({"type": "hf"})  # It needs a model's name, or else its own example.
AXES["tokenizer"].append({"type": next(iter(lmloom.get("tokenizer", "hf").law_examples()))})
AXES["encoder"].remove({"type": "transformer"})  # The preset would choose its direction.
AXES["encoder"] += [
    {"type": "rnn", "activation": "relu"},
    {"type": "transformer", "direction": "causal"},
    {"type": "transformer", "direction": "causal", "positions": "sinusoidal"},
    {"type": "transformer", "direction": "causal", "norm": "rms", "norm_position": "post"},
    {"type": "transformer", "direction": "prefix"},
    {"type": "transformer", "direction": "bidirectional"},
]
for name in ("ppo", "grpo"):
    AXES["objective"].remove({"type": name})
    AXES["objective"].append(
        {"type": name, "reward": lambda _, all: map(share, all), "max_tokens": 3}
    )
AXES["model"] = [{}, {"tie": True}, {"embedding": "one-hot"}]


objective_named = functools.cache(functools.partial(lmloom.get, "objective"))


def reader(objective):
    """Of the data that it learns from, unless that is running text."""
    cls = objective_named(objective["type"])
    labelled = {"labels": "table", "tags": "conll"}.get(cls.outputs[0])
    return "preferences" if cls.answers == 2 else labelled


def refusal(mix):
    """The reason for which a mix, or a part of one, must be refused."""
    names = {kind: table.get("type") for kind, table in mix.items()}
    if names.get("objective") in ("reward", "dpo", "ppo", "grpo"):
        if names.get("projection") in ("sparsemax", "entmax"):
            return "projection"
        if names.get("regularizer") in ("label-smoothing", "entropy"):
            return "acts on the loss of a token"
    if "objective" in mix and objective_named(names["objective"]).outputs[0] != "tokens":
        return "cannot be the output matrix" if mix.get("model") == {"tie": True} else None
    if "objective" in mix and "encoder" in mix:
        masked = objective_named(mix["objective"]["type"]).masked
        if masked != (mix["encoder"].get("direction") == "bidirectional"):
            return "looks both ways" if masked else "sees the next token"
    return None


def pairwise_cover():
    """Each pair in a mix that can train, found greedily, and one mix for each pair that cannot."""

    def tables(choice):
        return {kind: AXES[kind][index] for kind, index in choice}

    def pairs(choice):
        return set(itertools.combinations(choice, 2))

    def around(pair):
        return tuple(({k: draw(len(AXES[k])) for k in AXES} | dict(pair)).items())

    draw = random.Random(0).randrange
    values = [(kind, index) for kind in AXES for index in range(len(AXES[kind]))]
    wanted = {pair for pair in pairs(values) if pair[0][0] != pair[1][0]}
    impossible = sorted(pair for pair in wanted if refusal(tables(pair)))
    mixes = [around(pair) for pair in impossible]
    wanted -= set(impossible)
    while wanted:
        tries = map(around, [min(wanted)] * 500)
        valid = (choice for choice in tries if not refusal(tables(choice)))
        mixes.append(max(valid, key=lambda choice: len(pairs(choice) & wanted)))
        wanted -= pairs(mixes[-1])
    return list(map(tables, mixes))


def name(mix):
    return "-".join(
        getattr(value, "__name__", str(value)) for table in mix.values() for value in table.values()
    )


def paced(number, mix):
    """`make test` takes every refusal, and a sixth of the mixes that train quickly."""
    dear = any(table.get("type") in ("gd", "mlm", "sparsemax") for table in mix.values())
    slow = number % 6 or dear
    marks = [pytest.mark.slow] if slow and not refusal(mix) else []
    return pytest.param(mix, marks=marks, id=name(mix))


def has_learned(model, spec):
    figures = model.summary["validation"]
    if "reward" in figures:
        return figures["reward"] > lmloom.build(spec).evaluate(spec["data"]["validation"])["reward"]
    if reader(spec["objective"]):  # The commonest label is right half of the time.
        return figures["accuracy"] > 0.8
    loss = math.log(figures.get("epsilon_perplexity") or math.exp(figures["loss"]))
    return loss < 0.8 * unigram_loss(model.tokenizer.encode(spec["data"]["train"]["text"]))


@pytest.mark.filterwarnings("ignore:BPE ran out")
@pytest.mark.parametrize("mix", [paced(*each) for each in enumerate(pairwise_cover())])
def test_a_mix_learns_reloads_and_generates_or_is_refused(mix):
    *tables, decoder = ((kind, mix[kind]) for kind in KINDS)
    sizes, objective = {"width": 32, "layers": 1}, mix["objective"]["type"]
    known = attrs.fields_dict(lmloom.get("encoder", mix["encoder"]["type"]))
    # Too much to learn by heart, unless every step reads all of it.
    text = sentences(64 if lmloom.get("optimizer", mix["optimizer"]["type"])().full_batch else 500)
    spec = dict(tables) | {
        "data": {"train": {"text": text}, "validation": {"text": sentences(64, seed=1)}},
        "encoder": mix["encoder"] | {key: size for key, size in sizes.items() if key in known},
        "model": {"context": 16, **mix["model"]},
        "train": {"batch_size": 16, "device": "cpu"},
    }
    if labelled := reader(mix["objective"]):
        spec |= {"data": task(labelled)["data"], "model": {"context": 32, **mix["model"]}}
    if objective in ("reward", "dpo", "ppo", "grpo"):
        spec["model"] |= {"bias": False, "end_prompt": False}
    if objective in ("ppo", "grpo"):
        spec["data"]["too_long"] = "cut"
    if reason := refusal(mix):
        with pytest.raises(lmloom.SpecError, match=reason):
            train(spec)
        return

    lengths = {"mlm": (100, 300, 900), "ppo": (20, 40, 160), "grpo": (10, 40)}.get(
        objective, (30, 150)
    )  # Most are quick.
    for steps in lengths:
        spec["train"] |= {"steps": steps, "eval_every": steps // 2}
        if has_learned(model := train(spec, "run", overwrite=True), spec):
            break
    assert has_learned(model, spec)

    loaded = lmloom.load("run", device="cpu")
    if labelled:
        assert loaded.evaluate() == model.evaluate()
        return
    assert loaded.score("the dog barks", eos=False) == model.score("the dog barks", eos=False)
    if not model.spec.objective.masked:
        options = {"decoder": decoder[1]["type"], "max_tokens": 5, "seed": 0}
        assert loaded.generate("the", **options) == model.generate("the", **options)
        assert loaded.generate("the", **options).text or objective in ("ppo", "grpo")
