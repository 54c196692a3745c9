"""Rows of several documents give what those documents give alone."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom._model.inputs import pack
from lmloom_data.datasets import PackedDataset, first_fit_decreasing
from support import (
    ENCODERS,
    LINES,
    MASKED,
    OPEN_TRANSFORMERS,
    SGD,
    gradients,
    scrambled,
    slow_except,
    tiny,
    train,
)
from unique import find_split, tokens_of

TEXTS = ["abcdefghijklmn"[n % 5 :][: 1 + n * 7 % 11] for n in range(40)]


def packed(lines, context):
    data = lmloom.get("data", "text")(train={"text": lines}, validation=0)
    tokens = tokens_of(find_split(data, "train"), lmloom.get("tokenizer", "byte")())
    dataset = PackedDataset(tokens, context, 256)
    return dataset.batch(range(len(dataset)))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_the_bins_are_those_of_plain_first_fit_decreasing(sizes):
    bins = []
    for size in sorted(sizes, reverse=True):
        if not (room := [each for each in bins if sum(each) + size <= 20]):
            bins.append([])
        (room or bins[-1:])[0].append(size)
    members, edges = first_fit_decreasing(np.array(sizes), 20)
    assert sorted(members) == [*range(len(sizes))]
    assert [[sizes[i] for i in each] for each in np.split(members, edges[1:-1])] == bins


def test_a_long_document_is_divided_and_nothing_is_lost():
    batch = packed(["abcdefghij", "x"], 8)
    assert batch.ids.tolist() == [[256, *b"abcdefg"], [*b"hij", 256, *b"x", 256, 256, 256]]
    assert batch.pick(batch.targets).tolist() == [*b"abcdefghij", 256, *b"x", 256]
    assert batch.documents.tolist() == [[0] * 8, [0, 0, 0, 1, 1, -1, -1, -1]]


@pytest.mark.parametrize("options", [{}, {"positions": "learned"}, *OPEN_TRANSFORMERS.values()])
def test_packed_text_has_the_loss_and_the_gradients_of_its_documents(options):
    model, found = scrambled(tiny(encoder=options, model={"embedding": "n-gram"})).train(), []
    alone = lmloom.Batch.from_rows([[256, *text.encode(), 256] for text in TEXTS])
    for batch in (together := packed(TEXTS, 16), alone):
        model.zero_grad()
        (loss := model(batch)).mean.backward()
        found.append((loss.terms, loss.mean.detach(), gradients(model)))
    assert together.real.float().mean() > 0.95
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


def test_an_eos_inside_an_example_is_no_boundary():
    batch = lmloom.Batch.from_rows([[256, 97, 256, 98, 256], [256, 99, 256], [256] * 7])
    assert pack(batch).layout.documents.tolist() == [[2] * 6, [0, 0, 0, 0, 1, 1]]


def rows(make):
    return {"text": "\n".join(json.dumps(make(text, TEXTS[-n])) for n, text in enumerate(TEXTS))}


TABLE = {"type": "table", "train": rows(lambda a, b: {"text": a, "b": b, "label": len(a) % 2})}
PAIRS = {"type": "pairs", "train": rows(lambda a, b: {"source": a, "target": b})}
CHOICES = rows(lambda a, b: {"prompt": a, "chosen": b, "rejected": "z"})
CASES = {
    "documents": tiny("\n".join(TEXTS), data=LINES),
    "masked": tiny("\n".join(TEXTS), data=LINES, **MASKED),
    "labels": tiny(data=TABLE),
    "two texts": tiny(data=TABLE | {"text": ["text", "b"]}, encoder={"segments": 2}),
    "prefix": tiny(data=PAIRS, encoder={"direction": "prefix"}),
    "rewards": tiny(data={"type": "preferences", "train": CHOICES}, objective="reward"),
}


@pytest.mark.parametrize("case", slow_except(CASES, "documents", "labels", "prefix"))
def test_packed_examples_train_as_padded_ones(case, monkeypatch):
    spec = CASES[case] | SGD | {"loader": "shuffled"}
    options = {
        "model.context": 32,
        "train.batch_size": 9,
        "model.init": "normal",
        "model.init_scale": 0.2,
    }
    shapes, advance = collections.defaultdict(int), lmloom.Model.advance

    def watched(model, ids, *rest):
        shapes[model.spec.data.pack] += ids.numel() * model.training
        return advance(model, ids, *rest)

    monkeypatch.setattr(lmloom.Model, "advance", watched)
    plain, dense = (train(spec, overrides=options | {"data.pack": flag}) for flag in (False, True))
    torch.testing.assert_close(dense.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert shapes[True] < 0.9 * shapes[False]


def test_packed_text_is_validated_document_by_document():
    data = {"documents": "line", "pack": True, "validation": {"text": "abc\nde"}}
    model = train(tiny("\n".join(TEXTS), data=data, objective="scheduled-sampling"), "run")
    nats = -sum(score.log_prob for score in model.score(["abc", "de"]))
    assert model.summary["validation"]["loss"] == pytest.approx(nats / 7)
    assert model.history[-1]["tokens"] > 0.9 * 6 * 4 * 16
    assert Path("run/spec.toml").read_text().count("pack = true") == 1


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"encoder": ENCODERS["lstm"]}, "cannot keep the documents of a row apart"),
        (MASKED, "data.stream = false"),
        ({"loader": "windows"}, "and no pack"),
    ],
)
def test_what_cannot_be_packed_is_refused(tables, message):
    with pytest.raises(lmloom.SpecError, match=message):
        lmloom.check(tiny(data={"pack": True}, **tables))


class Shifted(torch.nn.Module):
    """Adds some of the position before, and at first none."""

    def __init__(self):
        super().__init__()
        self.share = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, layout):
        return x + self.share * torch.nn.functional.pad(x, (0, 0, 1, -1))


def test_it_is_refused_if_a_part_lets_documents_see_each_other():
    class TokenShift(lmloom.Regularizer):
        def build(self, site, width):
            return Shifted() if site == "hidden" else None

    with pytest.raises(lmloom.LmloomError, match=r"data\.pack: .* see each other"):
        train(tiny(data=LINES | {"pack": True}, regularizer=[TokenShift()]))
