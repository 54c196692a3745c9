"""Awkward inputs and mixes of parts, where a fault would give a wrong number and no error."""

import collections
import copy
import math
from pathlib import Path

import attrs
import pytest
import safetensors.torch
import torch
from seqeval.metrics.sequence_labeling import get_entities

import lmloom
from hub import assert_same_outputs, save_random
from lmloom import Example
from lmloom_tokenizers.bpe import BPE
from lmloom_tokenizers.word import Word
from lmloom_transformer import Heads
from support import (
    DROPOUT,
    ENCODERS,
    assert_parts_equal_one_pass,
    gradients,
    next_log_probs,
    random_ids,
    scrambled,
    tiny,
    train,
)
from tasks import task

RARER = {
    "rnn": {"type": "rnn", "width": 16, "layers": 2},
    "sinusoidal": ENCODERS["transformer"] | {"positions": "sinusoidal"},
    "grouped": ENCODERS["transformer"] | {"attention": {"kv_heads": 1}},
}
LETTERS = {"type": "char", "unseen": "error"}
EVERY = ENCODERS | RARER
REGULARIZERS = [part["name"] for part in lmloom.list_parts("regularizer")]
NORMS = [{"type": name, "sites": ["embedding", "output"]} for name in ("layer-norm", "batch-norm")]

rarer_encoders = pytest.mark.parametrize("table", RARER.values(), ids=RARER)
every_encoder = pytest.mark.parametrize("table", EVERY.values(), ids=EVERY)


@every_encoder
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_decay_spares_the_gains_and_biases_that_regularizers_add(table, name):
    model = scrambled(tiny(encoder=table, regularizer=NORMS))
    before = copy.deepcopy(model.state_dict())
    optimizers = lmloom.get("optimizer", name)(weight_decay=0.5).build(model.weights())
    grouped = [id(p) for each in optimizers for group in each.param_groups for p in group["params"]]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
    for key, parameter in model.named_parameters():
        assert torch.equal(parameter, before[key]) == (parameter.ndim == 1), key


@every_encoder
@pytest.mark.parametrize("training", [False, True])
def test_all_regularizers_together_let_nothing_leak_from_the_future(table, training):
    others = [name for name in REGULARIZERS if not name.endswith("-norm")]
    model = scrambled(tiny(encoder=table, regularizer=[*NORMS, *others])).train(training)
    ids, outputs = random_ids(3, 12), []
    for inputs in (ids, torch.cat([ids[:, :7], 255 - ids[:, 7:]], dim=1)):
        torch.manual_seed(0)
        outputs.append(model.logits(model.advance(inputs)[0]))
    assert torch.equal(outputs[0][:, :7], outputs[1][:, :7])
    assert not torch.allclose(outputs[0][:, 7], outputs[1][:, 7])


@pytest.mark.parametrize("projection", ["softmax", "sparsemax"])
def test_penalties_on_no_tokens_are_zero(projection):
    spec = tiny(projection=projection, regularizer=["label-smoothing", "entropy"])
    model, batch = scrambled(spec).train(), lmloom.Batch.from_ids(random_ids(2, 6))
    loss = model(attrs.evolve(batch, scored=torch.zeros(2, 5, dtype=torch.bool))).mean
    loss.backward()
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in gradients(model).values())


@rarer_encoders
def test_the_rarer_encoders_read_a_text_in_parts_as_in_one_pass(table):
    assert_parts_equal_one_pass(table)


@rarer_encoders
def test_the_rarer_encoders_give_the_same_batched_and_alone(table):
    model, prompts = scrambled(tiny(encoder=table)), ["a", "fiver", "seventeen tokens."]
    alone = [model.score(prompt).log_prob for prompt in prompts]
    assert [score.log_prob for score in model.score(prompts)] == pytest.approx(alone, rel=1e-5)
    greedy = {"temperature": 0, "max_tokens": 6}
    assert model.generate(prompts, **greedy) == [model.generate(p, **greedy) for p in prompts]


def test_a_teacher_with_as_many_symbols_but_other_ones_is_refused():
    lmloom.build(tiny("ab" * 20, tokenizer=LETTERS)).save("teacher")
    student = {"tokenizer": LETTERS, "objective": {"type": "kl", "teacher": "teacher"}}
    lmloom.check(tiny("ab" * 20, **student))
    with pytest.raises(lmloom.LmloomError, match=r"another vocabulary: .* 3 tokens.* with 3\."):
        lmloom.check(tiny("xy" * 20, **student))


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
    base = scrambled(tiny("pabc" * 9, tokenizer=LETTERS, regularizer=regularizer))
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


@pytest.mark.filterwarnings("ignore:BPE ran out of pairs")
@pytest.mark.parametrize("character", " \na.7")
def test_bpe_learns_from_a_long_run_in_short_pieces(character):
    """Its trainer is quadratic in a piece's length, and an uncut run would end as one symbol."""
    text = character * 4096
    tokenizer = BPE(vocab_size=300).fit([text])
    assert max(map(len, tokenizer.vocabulary)) <= 128
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_words_that_spell_special_tokens_are_ordinary():
    text = "<|endoftext|> <s> </s> <eos> [MASK]"
    tokenizer = Word().fit([text])
    ids = tokenizer.encode(text)
    assert len({*ids} - {tokenizer.bos, tokenizer.eos, tokenizer.mask, tokenizer.unknown}) == 5
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("tokenizer", ["char", "word", {"type": "bpe", "vocab_size": 262}], ids=str)
def test_bytes_are_counted_in_the_text_and_not_in_its_tokens(tokenizer):
    model, text = scrambled(tiny("天下 大勢 分久 " * 20, tokenizer=tokenizer)), "天下  大勢 久分"
    figures = model.evaluate({"text": text})
    assert figures["tokens"] < figures["bytes"] == 21
    bits = figures["loss"] * (len(model.tokenizer.encode(text)) + 1) / math.log(2)
    assert figures["bits_per_byte"] == pytest.approx(bits / 21)


def test_a_llama_saved_in_bfloat16_keeps_its_far_positions():
    """bfloat16 has no odd number above 256."""
    theirs = save_random("llama", max_position_embeddings=400)
    copy.deepcopy(theirs).bfloat16().save_pretrained("hub")
    for parameter in theirs.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_same_outputs(lmloom.load("hf:hub", device="cpu"), theirs, texts=["xyz" * 100])


def test_rotary_angles_stay_exact_in_mixed_precision():
    blueprint = lmloom.Blueprint(width=4, context=300, vocab_size=2)
    heads = Heads(count=1, kv_count=1, width=4, direction="causal")
    rotation = lmloom.get("positions", "rotary")(base=100.0).build(blueprint, heads).bfloat16()
    x = torch.tensor([1.0, 1, 0, 0]).expand(1, 300, 1, 4)
    with torch.autocast("cpu", torch.bfloat16):
        turned, _, _ = rotation.qkv_mod(
            x, x, x, x, lmloom.Layout(positions=torch.arange(300)[None])
        )
    expected = [[f(t / slow) for f in (math.cos, math.sin) for slow in (1, 10)] for t in range(300)]
    torch.testing.assert_close(turned[0, :, 0], torch.tensor(expected), atol=1e-4, rtol=0)


def test_berts_spare_tensors_are_passed_over_and_a_stray_one_is_named():
    theirs, file = save_random("bert"), Path("hub/model.safetensors")
    tensors = safetensors.torch.load(file.read_bytes()) | {
        "bert.embeddings.position_ids": torch.arange(64)[None],
        "bert.pooler.dense.weight": torch.ones(24, 24),
        "cls.seq_relationship.weight": torch.ones(2, 24),
    }
    safetensors.torch.save_file(tensors, file)
    assert_same_outputs(lmloom.load("hf:hub", device="cpu"), theirs)
    safetensors.torch.save_file(tensors | {"bert.encoder.LayerNorm.gamma": torch.ones(24)}, file)
    with pytest.raises(lmloom.LmloomError, match=r"a tensor bert\.encoder\.LayerNorm\.gamma"):
        lmloom.load("hf:hub", device="cpu")


@pytest.mark.parametrize("context", [8, 16, 128])
def test_the_true_entities_are_counted_whatever_the_context(context):
    model = scrambled(task("conll", tokenizer="byte", model={"context": context}))
    Path("test.txt").write_text("Bo\tB-PER\nLi\tI-PER\nto\tO\nOslo\tB-LOC\n" * 6)
    figures = model.evaluate("test.txt")
    assert (figures["words"], figures["support"]) == (24, 12)


@pytest.mark.parametrize(
    "between",
    ["\t\n", "\n-DOCSTART- O\n\n", "\n-DOCSTART- O\n", "-DOCSTART- O\n\n", "-DOCSTART- O\n"],
)
def test_an_iob1_entity_ends_with_its_sentence_or_document(between):
    Path("data.txt").write_text(f"in O\nOslo I-LOC\n{between}Rome I-LOC\nfell O\n")
    reader = lmloom.get("data", "conll")(train="data.txt")
    found = [
        example.texts[first : last + 1]
        for example in reader.examples(reader.train.sources())
        for _, first, last in get_entities(list(example.targets))
    ]
    assert found == [("Oslo",), ("Rome",)]
