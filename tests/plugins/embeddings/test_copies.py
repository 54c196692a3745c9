"""Copying by the longest match, and the text before a window that the core gives it."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom_embeddings.copies import LENGTHS, LONGEST, longest_match
from support import ENCODERS, scrambled, sentences, tiny, train

REACH = 40
COPYING = {"model": {"embedding": {"type": "n-gram", "rows": 0, "reach": REACH}}}


def plain_match(window, reach):
    """The level and the distance of the best match, by trying each length at each distance."""
    found = [
        (level, -distance)
        for level, length in enumerate(LENGTHS, 1)
        for distance in range(1, reach + 1)
        if window[-length - distance : -distance] == window[-length:]
    ]
    level, distance = max(found, default=(0, 0))
    return level, -distance


@given(st.integers(1, 90), st.integers(1, 150), st.integers(2, 6), st.integers(0, 999))
def test_both_ways_find_the_latest_of_the_longest_matches(reach, time, symbols, seed):
    generator = torch.Generator().manual_seed(seed)
    text = torch.randint(symbols, (2, reach + LONGEST - 1 + time), generator=generator)
    ids = text.unfold(1, reach + LONGEST, 1)
    wanted = torch.tensor([[plain_match(window, reach) for window in row] for row in ids.tolist()])
    for windows in (ids, ids.contiguous()):
        assert torch.stack(longest_match(windows, symbols), -1).equal(wanted)


def test_a_token_gets_the_vector_of_what_followed_its_match():
    copies = scrambled(tiny(**COPYING)).embedding.copies
    ids = torch.tensor([*[0] * (REACH - 1), *b"abcxyz.ab"])
    kind = 2 * 6 + 1  # two tokens, from 5 to 16 back
    gain = 1 + copies.gains.weight[kind] + copies.trust.weight[ord("b")]
    wanted = copies.followers.weight[ord("c")] * gain + copies.marks.weight[kind]
    torch.testing.assert_close(copies(ids), wanted)


@torch.no_grad()
def plain_log_probs(model, ids, stride):
    """Embed the whole text at once, and give the encoder its windows one by one."""
    look_back, context = model.spec.model.embedding.look_back, model.spec.model.context
    padded = torch.tensor([[model.tokenizer.bos] * look_back + ids[:-1]])
    vectors, found = model.embedding(padded.unfold(1, look_back + 1, 1).contiguous()), []
    for place, target in enumerate(ids[1:]):
        start = max(-((context - 1 - place) // stride), 0) * stride
        hidden, _ = model.encoder(vectors[:, start : place + 1], lmloom.Layout(), None)
        found.append(float(model.log_probs(hidden[0, -1:])[0, target]))
    return found


@pytest.mark.parametrize("encoder", ["transformer", "learned", "lstm"])
def test_scoring_evaluation_and_generation_see_the_text_before_the_window(encoder):
    model, text = scrambled(tiny(**COPYING, encoder=ENCODERS[encoder])), sentences(8)[:99]
    ids = [model.tokenizer.bos, *text.encode(), model.tokenizer.eos]
    strides = (999, 999) if encoder == "lstm" else (8, 16)
    if encoder == "lstm":
        model = scrambled(tiny(model=COPYING["model"] | {"context": 999}, encoder=ENCODERS["lstm"]))
    wanted = plain_log_probs(model, ids, strides[0])
    assert model.score(text, eos=True).log_probs == pytest.approx(wanted, abs=1e-4)
    loss = -sum(plain_log_probs(model, ids, strides[1])) / len(wanted)
    assert model.evaluate({"text": text})["loss"] == pytest.approx(loss, abs=1e-4)
    frontier = model.frontier([text[:20]], 99)
    for symbol, log_prob in zip(ids[21:], wanted[20:], strict=True):
        assert float(frontier.log_probs()[0, symbol]) == pytest.approx(log_prob, abs=1e-4)
        frontier.advance(frontier.extend([0], [symbol]))


@pytest.mark.parametrize("size", [30, 200])
def test_a_training_row_has_the_text_before_it_and_never_its_own(size):
    text, batches = "".join(map(chr, range(300, 300 + size))), []

    class Noting(lmloom.get("objective", "mle")):
        def loss(self, model, batch):
            batches.append(batch)
            return super().loss(model, batch)

    spec = tiny(text, **COPYING, tokenizer={"type": "char"}, objective=Noting())
    model = train(spec | {"data": spec["data"] | {"validation": 0}})
    ring, bos = [*model.tokenizer.encode(text), model.tokenizer.eos] * 3, model.tokenizer.bos
    rows = [row for batch in batches for row in batch.split(1) if row.ids[0, 0] != bos]
    for row in rows:
        history, start = row.extras["history"][0].tolist(), ring.index(row.ids[0, 0], size)
        known = min(len(history), size - 16)
        assert history == [bos] * (len(history) - known) + ring[start - known : start]
        assert {*history} & {*row.targets[0].tolist()} <= {bos}
    assert len(rows) > 10


def doubled_lines(count):
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randint(97, 123, (30,), generator=generator) for _ in range(count))
    return "".join(f"{bytes(line.tolist()).decode() * 2}\n" for line in draws)


def test_it_learns_to_copy_from_beyond_its_context():
    text, tables = doubled_lines(600), {"train": {"steps": 120, "batch_size": 16}}
    plain, copying = (
        train(tiny(text, **tables, **own)).summary["validation"]["loss"] for own in ({}, COPYING)
    )
    assert copying < 0.7 * plain


@pytest.mark.parametrize("data", [{}, {"documents": "line", "stream": False}])
def test_a_block_of_validation_text_copies_from_the_text_before_it(data):
    Path("input.txt").write_text(doubled_lines(600))
    data = {"train": "input.txt", "validation": 0.1, **data}
    model = train(tiny(data=data, train={"steps": 120, "batch_size": 16}, **COPYING))
    whole, blocks = model.evaluate(), model.evaluate_blocks(50)
    for key in ("tokens", "bytes"):
        assert sum(block[key] for block in blocks) == whole[key]
    nats = sum(block["loss"] * block["tokens"] for block in blocks)
    assert nats == pytest.approx(whole["loss"] * whole["tokens"], rel=0.01)
