"""How examples become batches, and prompts that are read both ways."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom import Example
from support import scrambled
from tasks import task

E = 256  # BOS and EOS


def model_for(outputs, direction="bidirectional", context=16, model=None, **head):
    labels = {} if outputs == "tokens" else {"labels": ["x", "y"]}
    encoder = {"type": "transformer", "width": 16, "direction": direction, "segments": 2}
    return scrambled(
        {
            "tokenizer": "byte",
            "model": {"context": context, **(model or {})},
            "encoder": encoder,
            "head": {"type": outputs, **labels, **head},
            "objective": "kl",
        }
    )


def test_a_pair_is_framed_as_two_segments_with_one_label():
    batch = model_for("labels").batch([Example(("ab", "c"), ("Y",)), Example(("d",), ("x",))])
    assert batch.ids[batch.real].tolist() == [E, 97, 98, E, 99, E, E, 100, E]
    assert batch.prefix.tolist() == [4, 3]
    assert batch.pick(batch.targets).tolist() == [1, 0]


@pytest.mark.parametrize("end_prompt", [False, True])
def test_an_answer_is_scored_as_score_scores_it(end_prompt):
    model = model_for("tokens", "prefix", model={"end_prompt": end_prompt})
    batch = model.batch([Example(("ab ",), ("cd",)), Example(("e",), ("f",))])
    assert batch.ids[0].tolist() == [E, *b"ab ", *[E] * end_prompt, *b"cd"]
    assert batch.pick(batch.targets).tolist() == [*b"cd", E, *b"f", E]
    scores = model.score("cd", given="ab ").log_prob + model.score("f", given="e").log_prob
    assert model(batch).total.item() == pytest.approx(-scores, rel=1e-5)


@pytest.fixture(scope="module")
def taggers():
    return {direction: model_for("tags", direction) for direction in ("causal", "bidirectional")}


@given(st.lists(st.integers(0, 20), max_size=30), st.sampled_from(["causal", "bidirectional"]))
def test_each_word_is_read_once_whatever_the_length(taggers, lengths, direction):
    words = tuple(chr(65 + i) * n for i, n in enumerate(lengths))
    tags = tuple("xy"[n % 2] for n in lengths)
    model = taggers[direction]
    assert model.label_logits([Example(words)])[0].shape == (len(words), 2)
    if words:
        batch = model.batch([Example(words, tags)])
        assert batch.ids.shape[1] <= 16
        assert batch.pick(batch.targets).tolist() == [n % 2 for n in lengths]
        read = [ord(f" {word}"[-1 if direction == "causal" else 0]) for word in words]
        assert batch.pick(batch.ids).tolist() == read


@pytest.mark.parametrize("reads", ["mean", "first", "last"])
def test_a_label_is_read_from_the_stated_positions_whatever_the_padding(reads):
    model = model_for("labels", reads=reads)
    hidden = model.encodings("abc")
    pooled = {"mean": hidden.mean(0), "first": hidden[0], "last": hidden[-1]}[reads]
    found, _ = model.label_logits([Example(("abc",)), Example(("a longer one",))])
    torch.testing.assert_close(found, model.logits(pooled[None]))


def test_a_prefix_is_read_both_ways():
    model, layout = model_for("tokens", "prefix"), lmloom.Layout(prefix=torch.tensor([3, 3]))
    one, other = model.advance(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]), None, layout)[0]
    assert not torch.allclose(one[0], other[0])


@pytest.mark.parametrize("end_prompt", [False, True])
def test_prompts_of_any_lengths_continue_as_a_plain_pass_would(end_prompt):
    model, prompts = (
        model_for("tokens", "prefix", model={"end_prompt": end_prompt}),
        ["a", "bcdef", "gh"],
    )

    def plain(prompt):
        ids = [E, *prompt.encode(), *[E] * end_prompt]
        layout = lmloom.Layout(prefix=torch.tensor([len(ids)]))
        for _ in range(5):
            hidden = model.advance(torch.tensor([ids]), None, layout)[0]
            ids.append(model.logits(hidden[0, -1:]).argmax().item())
        return ids[-5:]

    expected = [*map(plain, prompts)]
    assert [list(g.ids) for g in model.generate(prompts, max_tokens=5, temperature=0)] == expected
    assert model.next_log_probs(prompts).argmax(-1).tolist() == [ids[0] for ids in expected]
    search = lmloom.get("decoder", "greedy")().search(model.frontier(prompts, 5), None)
    last = {h.prompt: list(h.ids) for h in search}
    assert [last[index] for index in range(3)] == expected


def test_an_epoch_has_each_example_once_in_batches_of_like_lengths():
    spec = lmloom.build(task("table", tokenizer={"type": "byte"}, model={"context": 64})).spec
    lengths = np.random.default_rng(0).integers(1, 60, 1000)
    examples = [Example(("a" * n,), ("good",)) for n in lengths]
    dataset = lmloom.get("corpus", "default")().dataset(spec, examples)
    batch_of = lmloom.get("loader", "length-grouped")().build(dataset, 16, 125, 0)
    batches = [*map(batch_of, range(125))]
    owners = torch.cat([batch.extras["owner"] for batch in batches]).view(2, 1000)
    assert (owners.sort().values == torch.arange(1000)).all()
    assert not owners[0].equal(owners[1])
    assert sum(batch.ids.numel() for batch in batches) < 1.08 * 2 * (lengths + 2).sum()
    widths = [batch.ids.shape[1] for batch in batches[:30]]
    assert widths != sorted(widths)


def test_labels_in_two_letter_cases_are_one_unless_listed():
    spec = task("table")
    Path("train.txt").write_text("text,label\na,good\nb,Good\nc,good\nd,bad\n")
    assert lmloom.build(spec).spec.head.labels == ("bad", "good")
    model = lmloom.build(spec | {"head": {"labels": ["good", "Good", "bad"]}})
    assert model.batch([Example(("a",), ("Good",))]).targets[0, 0] == 1


def test_rows_of_any_lengths_make_a_batch():
    batch = lmloom.Batch.from_rows([[9, 1, 2, 3], [9, 4, 5]], prefix=[2, 1])
    assert batch.real.tolist() == [[True, True, True], [True, True, False]]
    assert (batch.pick(batch.ids).tolist(), batch.pick(batch.targets).tolist()) == (
        [1, 2, 9, 4],
        [2, 3, 4, 5],
    )
