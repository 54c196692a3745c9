"""Changes to the next token's distribution, beside those of transformers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import lmloom
from lmloom_decoding.decoders import Sampling
from support import next_log_probs, scrambled, tiny

transformers = pytest.importorskip("transformers")
MinP = lmloom.get("processor", "min-p")


@given(seed=st.integers(0, 999), p=st.floats(0.01, 0.99), temperature=st.floats(0.3, 3))
def test_min_p_keeps_what_transformers_keeps(seed, p, temperature):
    log_probs = torch.randn(3, 9, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
    theirs = transformers.MinPLogitsWarper(p)
    assert_close(MinP(p=p).adjust_log_probs(log_probs, []), theirs(None, log_probs))
    found = Sampling(min_p=p, temperature=temperature).distribution(log_probs)
    assert_close(found.float(), theirs(None, log_probs / temperature).softmax(-1))


@pytest.mark.parametrize("decoder", [{"temperature": 0}, {"decoder": "beam", "width": 1}])
def test_the_repetition_penalty_writes_what_that_of_transformers_would(decoder):
    model, prompts = scrambled(tiny(encoder={"feed_forward": {"expansion": 4}})), ["aab", "the c"]
    theirs = transformers.RepetitionPenaltyLogitsProcessor(3.0)
    found = model.generate(prompts, max_tokens=9, repetition_penalty=3.0, **decoder)
    for prompt, generation in zip(prompts, found, strict=True):
        ids = [*prompt.encode()]
        for _ in range(9):
            hidden = model.advance(torch.tensor([[model.tokenizer.bos, *ids]]))[0][:, -1]
            ids.append(theirs(torch.tensor([ids]), model.logits(hidden)).argmax().item())
        assert [*generation.ids] == ids[len(prompt) :]
    assert found != model.generate(prompts, max_tokens=9, **decoder)


class Without(lmloom.Processor):
    """Rules out the likeliest token."""

    def adjust_log_probs(self, log_probs, hypotheses):
        return log_probs.scatter(1, log_probs.argmax(1, keepdim=True), -math.inf)


def test_processors_act_one_after_another():
    model = scrambled(tiny())
    ranked = next_log_probs(model, [model.tokenizer.bos, *b"a"]).argsort(descending=True)
    for processors, rank in (([Without()], 1), ([Without()] * 2, 2), ([Without(), MinP(p=1.0)], 1)):
        options = {} if isinstance(processors[-1], MinP) else {"temperature": 0}
        found = model.generate("a", max_tokens=1, processors=processors, **options)
        assert found.ids[0] == ranked[rank]


def test_a_decoder_sees_the_tokens_so_far():
    class Counting(lmloom.get("decoder", "greedy")):
        def adjust_log_probs(self, log_probs, hypotheses):
            last = torch.tensor([(each.prompt_ids + each.ids)[-1] for each in hypotheses])
            return torch.nn.functional.one_hot(last + 1, log_probs.shape[1]).log()

    found = scrambled(tiny()).generate(["a", "xx1"], max_tokens=3, decoder=Counting())
    assert [each.text for each in found] == ["bcd", "234"]


def test_the_flags(cli, run):
    asked = ["generate", "run", "--prompt", "the", "--max-tokens", 9, "--json"]
    greedy = cli(*asked, "--temperature", 0)[0]["text"]
    assert cli(*asked, "--min-p", 1)[0]["text"] == greedy
    assert cli(*asked, "--min-p", 1, "--repetition-penalty", 99)[0]["text"] != greedy
    assert "penalty" in cli(*asked, "--repetition-penalty", 0, status=2)
